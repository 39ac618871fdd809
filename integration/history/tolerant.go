package history

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// The rules that CheckTolerant verifies.
const (
	CompleteReports  Rule = "every overlap is reported"
	TruthfulReports  Rule = "every report is of an overlap"
	DeliveredReports Rule = "every report reaches an owner"
	BoundedLag       Rule = "no checkpoint is older than the bound"
	MergedSaves      Rule = "a merge includes both sides"
)

const (
	// ReplicationLag is how long before a fault a checkpoint must have been saved to survive it.
	ReplicationLag = time.Second
	// overlapTolerance covers the doyens' resolution, message delays and the holders' safety margin.
	overlapTolerance = 700 * time.Millisecond
)

// SaveCounts is a tolerant checkpoint: how many saves of each claim it includes.
type SaveCounts map[string]int

// Claim is one claim, as its holder saw it.
type Claim struct {
	ID, Resource string
	Start, End   time.Duration
	// CrashTime, unless it is 0, is when the holder crashed. A doyen counts the claim until End, its deadline.
	CrashTime  time.Duration
	Checkpoint SaveCounts // the grant's
	Rewound    bool
	// SaveTimes has the time at which each of the claim's saves was acknowledged.
	SaveTimes []time.Duration
}

// Report is an overlap report.
type Report struct {
	ID, Resource  string
	Winner, Loser string // claim ids
	Overlap       time.Duration
	// LoserCheckpoint is the last checkpoint on the loser's side.
	LoserCheckpoint SaveCounts
	// IsDelivered means that an owner received the report, and that the cluster lists it as acknowledged.
	IsDelivered bool
}

// Outage lasts from a split or a doyen's crash until the cluster has recovered.
type Outage struct {
	Start, End time.Duration
	CrashTimes []time.Duration
}

// TolerantRun is the history of a tolerant group whose workers merge checkpoints.
type TolerantRun struct {
	Claims           []Claim
	Reports          []Report // as listed at the end
	Outages          []Outage
	FinalCheckpoints map[string]SaveCounts // by resource
}

// CheckTolerant returns every violation in run.
func CheckTolerant(run TolerantRun) []Violation {
	return slices.Concat(run.checkReports(), run.checkGrants(), run.checkFinalCheckpoints())
}

func measureOverlap(a, b Claim) time.Duration { return min(a.End, b.End) - max(a.Start, b.Start) }

func endAtCrash(c Claim) Claim {
	if c.CrashTime != 0 {
		c.End = min(c.End, c.CrashTime)
	}
	return c
}

func (run TolerantRun) checkReports() (violations []Violation) {
	claims, isReported, isSeen := map[string]Claim{}, map[[2]string]bool{}, map[string]bool{}
	for _, c := range run.Claims {
		claims[c.ID] = c
	}
	for _, r := range run.Reports {
		winner, loser := claims[r.Winner], claims[r.Loser]
		addViolation := func(rule Rule, format string, args ...any) {
			violations = append(violations, Violation{rule, r.Resource, loser.End, fmt.Sprintf("%s of %s and %s: ", r.ID, r.Winner, r.Loser) + fmt.Sprintf(format, args...)})
		}
		if !r.IsDelivered {
			addViolation(DeliveredReports, "no owner received and acknowledged it")
		}
		content := fmt.Sprint(r.Winner, r.Loser, r.LoserCheckpoint)
		if isSeen[content] {
			addViolation(TruthfulReports, "it repeats another report")
		}
		isSeen[content] = true
		if r.Overlap == 0 {
			continue // it reports a checkpoint, which checkFinalCheckpoints covers
		}
		isReported[[2]string{r.Winner, r.Loser}], isReported[[2]string{r.Loser, r.Winner}] = true, true
		if actual := measureOverlap(winner, loser); winner.ID == "" || loser.ID == "" || actual <= -overlapTolerance {
			addViolation(TruthfulReports, "it says %v, but they were %v apart", r.Overlap, -actual)
		}
	}
	for i, a := range run.Claims {
		for _, b := range run.Claims[i+1:] {
			if overlap := measureOverlap(endAtCrash(a), endAtCrash(b)); a.Resource == b.Resource && overlap > overlapTolerance && !isReported[[2]string{a.ID, b.ID}] {
				violations = append(violations, Violation{CompleteReports, a.Resource, min(a.End, b.End), fmt.Sprintf("%s and %s overlapped for %v", a.ID, b.ID, overlap)})
			}
		}
	}
	return violations
}

// mayBeLost reports whether a save that was acknowledged at saveTime may have died with a doyen.
func (run TolerantRun) mayBeLost(saveTime time.Duration) bool {
	return slices.ContainsFunc(run.Outages, func(o Outage) bool {
		return slices.ContainsFunc(o.CrashTimes, func(crash time.Duration) bool { return (crash - saveTime).Abs() < ReplicationLag })
	})
}

// findMissingSave describes a save of resource, acknowledged before cutoff, that checkpoint must include and does not.
func (run TolerantRun) findMissingSave(resource string, checkpoint SaveCounts, cutoff time.Duration) string {
	for _, c := range run.Claims {
		for i, saveTime := range c.SaveTimes {
			if c.Resource == resource && saveTime < cutoff && checkpoint[c.ID] <= i && !run.mayBeLost(saveTime) {
				return fmt.Sprintf("save %d of %s, acknowledged at %.4fs", i+1, c.ID, saveTime.Seconds())
			}
		}
	}
	return ""
}

// checkGrants requires a grant to include every earlier save. During an outage it need only include those
// before the outage or, if it is marked as rewound, those at least ReplicationLag before.
func (run TolerantRun) checkGrants() (violations []Violation) {
	for _, c := range run.Claims {
		cutoff := c.Start
		if i := slices.IndexFunc(run.Outages, func(o Outage) bool { return o.Start <= c.Start && c.Start <= o.End }); i >= 0 {
			cutoff = run.Outages[i].Start
			if c.Rewound || run.followsRewoundClaim(c, cutoff) {
				cutoff -= ReplicationLag
			}
		}
		if missing := run.findMissingSave(c.Resource, c.Checkpoint, cutoff); missing != "" {
			violations = append(violations, Violation{BoundedLag, c.Resource, c.Start, fmt.Sprintf("the grant of %s (rewound: %v) lacks %s", c.ID, c.Rewound, missing)})
		}
	}
	return violations
}

// followsRewoundClaim reports whether c continues the checkpoint of a rewound claim that started after since.
func (run TolerantRun) followsRewoundClaim(c Claim, since time.Duration) bool {
	return slices.ContainsFunc(run.Claims, func(earlier Claim) bool {
		return earlier.Rewound && earlier.Start >= since && c.Checkpoint[earlier.ID] > 0
	})
}

func (run TolerantRun) checkFinalCheckpoints() (violations []Violation) {
	for _, resource := range slices.Sorted(maps.Keys(run.FinalCheckpoints)) {
		if missing := run.findMissingSave(resource, run.FinalCheckpoints[resource], 1<<62); missing != "" {
			violations = append(violations, Violation{Rule: MergedSaves, Resource: resource, Detail: "the last checkpoint lacks " + missing})
		}
	}
	return violations
}
