package replica

import pb "github.com/doyen/doyen/proto/doyen/v1"

// maxDriftDivisor allows two clocks' rates to differ by 2%.
const maxDriftDivisor = 50

// clockOffset converts the times on one stream from the sender's monotonic clock to the receiver's.
// It follows the fastest recent message, so a converted time is late by the network's delay and not
// by the time that a message was queued.
type clockOffset struct {
	offset     int64
	sampleTime int64 // 0 before the first message
}

// convertPage converts the times in page, which was received at now.
func (c *clockOffset) convertPage(page *pb.StatePage, now int64) {
	offset := now - page.Now
	if c.sampleTime != 0 {
		offset = min(offset, c.offset+(now-c.sampleTime)/maxDriftDivisor)
	}
	c.offset, c.sampleTime = offset, now
	if page.Position != nil {
		page.Position.Time += offset
	}
	for _, entry := range page.Entries {
		for _, r := range entry.GetPartition().GetClaims() {
			r.Start, r.End = r.Start+offset, r.End+offset
			if r.SaveTime != 0 {
				r.SaveTime += offset
			}
		}
	}
}
