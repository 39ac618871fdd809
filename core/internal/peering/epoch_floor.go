package peering

import (
	"slices"
	"time"

	"github.com/doyen/doyen/core/ledger"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const (
	// maxClockFloor is a Unix time in microseconds, in the year 2112. A later
	// reading is ignored, so no clock can consume more than half of all epochs.
	maxClockFloor = 1 << 52
	// maxClockSkew is the largest difference between members' wall clocks that is not treated as a clock
	// error.
	maxClockSkew = 10 * time.Second
	// epochFloorFormat is the first ledger format that applies a floor in every term.
	epochFloorFormat = 2
)

type statusSample struct {
	status     *pb.CoreStatus
	receivedAt time.Time
}

// floorInputs holds the clocks, floors and formats that the members reported, including this core.
type floorInputs struct {
	clocks           []int64 // sorted Unix microseconds, extrapolated to now
	configuredFloor  uint64  // the highest --epoch-floor
	lowestFormat     uint32
	hasUnknownMember bool
}

func (m *Manager) collectFloorInputs() floorInputs {
	members := m.replica.View().Members
	inputs := floorInputs{clocks: []int64{m.cfg.WallClock().UnixMicro()}, configuredFloor: m.cfg.EpochFloor, lowestFormat: m.cfg.Format}
	for _, member := range members {
		value, _ := m.statusSamples.Load(member.ID)
		sample, found := value.(statusSample)
		if !found {
			inputs.hasUnknownMember = inputs.hasUnknownMember || member.ID != m.self.ID
			continue
		}
		inputs.lowestFormat = min(inputs.lowestFormat, sample.status.GetFormat())
		if floor := sample.status.GetEpochFloor(); floor <= ledger.MaxEpochFloor {
			inputs.configuredFloor = max(inputs.configuredFloor, floor)
		}
		if clock := sample.status.GetUnixMicros(); clock != 0 { // earlier releases do not send UnixMicros
			inputs.clocks = append(inputs.clocks, clock+time.Since(sample.receivedAt).Microseconds())
		}
	}
	slices.Sort(inputs.clocks)
	return inputs
}

// computeClockFloor returns the lower median of the clocks between 1 and maxClockFloor, or zero. A floor
// that is too low affects one term. A floor that is too high would stay in the ledger's counter, and make
// the floors of all later terms ineffective.
func (f floorInputs) computeClockFloor() uint64 {
	clocks := slices.DeleteFunc(slices.Clone(f.clocks), func(clock int64) bool { return clock <= 0 || clock > maxClockFloor })
	if len(clocks) == 0 {
		return 0
	}
	return uint64(clocks[(len(clocks)-1)/2])
}

func (f floorInputs) hasClockSkew() bool {
	return f.clocks[len(f.clocks)-1]-f.clocks[0] > maxClockSkew.Microseconds()
}

// GetEpochFloors implements authority.Config.EpochFloors.
func (m *Manager) GetEpochFloors() (clockFloor, configuredFloor uint64) {
	inputs := m.collectFloorInputs()
	return inputs.computeClockFloor(), inputs.configuredFloor
}

// prepareEpochFloor runs before a term's Begin command. It probes the members only if their responses could
// change the floor or the format that applies it, because an unresponsive member delays the term by
// probeTimeout.
func (l *leader) prepareEpochFloor() {
	m := l.manager
	inputs, format := m.collectFloorInputs(), l.Format.Load()
	isNewCluster := m.authority.ClusterID() == ""
	needsClocks := format >= epochFloorFormat && inputs.hasUnknownMember && (len(inputs.clocks) == 1 || inputs.hasClockSkew())
	if isNewCluster || needsClocks || inputs.lowestFormat > format {
		// If a member is unreachable, reconcileMembers raises the format later.
		view, _ := m.probeMembers(l.Context(), probeTimeout)
		l.Format.Store(max(format, view.ComputeCommonFormat()))
		inputs = m.collectFloorInputs()
	}
	if clockFloor := inputs.computeClockFloor(); clockFloor == 0 || inputs.hasClockSkew() {
		m.log.Warn("a core's wall clock is wrong; correct it, or epochs may repeat after a restore or rollback",
			"unix_micros", inputs.clocks, "clock_floor", clockFloor)
	}
	if inputs.configuredFloor > 0 && !isNewCluster && l.Format.Load() < epochFloorFormat {
		m.log.Warn("--epoch-floor has no effect until every core is upgraded and reachable", "epoch_floor", inputs.configuredFloor, "ledger_format", l.Format.Load())
	}
}
