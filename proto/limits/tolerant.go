package limits

// Limits on the state of tolerant groups.
const (
	// MaxClaimRecords is the number of ownership intervals that a partition retains.
	MaxClaimRecords = 32
	// MaxOverlapReports allows one report for each partition of the largest group.
	MaxOverlapReports = MaxPartitions
	// OverlapReportBytes bounds the size of all reports, with their checkpoints.
	OverlapReportBytes = 512 << 20
	// MaxAcknowledgedReports is the number of report ids in one call.
	MaxAcknowledgedReports = 256
)
