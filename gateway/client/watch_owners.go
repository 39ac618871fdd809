package client

import (
	"iter"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// reportedOwners is the state that a group's watch has yielded so far.
type reportedOwners struct {
	rows    []reportedRow
	isNamed bool
}

type reportedRow struct {
	name  string
	token uint64
}

// buildEvent returns the difference to table, to which parts have just been applied, and records it.
func (r *reportedOwners) buildEvent(table *assignment.Table, parts []*pb.Update) GroupEvent {
	event := GroupEvent{Reset: needsReset(table, parts, len(r.rows), r.isNamed), Named: table.IsNamed()}
	if event.Reset {
		*r = reportedOwners{isNamed: event.Named}
	}
	r.rows = append(r.rows, make([]reportedRow, len(table.Tokens)-len(r.rows))...)
	for p := range iterateChangedRows(table, parts, event.Reset) {
		previous, row := r.rows[p], reportedRow{table.Name(p), table.Tokens[p]}
		r.rows[p] = row
		if _, stillExists := table.FindName(previous.name); previous.name != "" && !stillExists {
			event.Removed = append(event.Removed, previous.name)
		}
		if (event.Reset || row != previous) && !table.IsVacant(p) {
			event.Owners = append(event.Owners, getOwner(table, p))
		}
	}
	return event
}

// needsReset reports whether a copy of table with rowCount rows cannot be updated from parts alone. Only a
// named group grows without moving keys.
func needsReset(table *assignment.Table, parts []*pb.Update, rowCount int, wasNamed bool) bool {
	return parts[0].Snapshot || parts[0].Deleted || table.IsNamed() != wasNamed || len(table.Tokens) < rowCount || len(table.Tokens) > rowCount && !wasNamed
}

// iterateChangedRows yields the indexes in parts, or with isReset every index of table.
func iterateChangedRows(table *assignment.Table, parts []*pb.Update, isReset bool) iter.Seq[int] {
	return func(yield func(int) bool) {
		if isReset {
			for p := range table.Tokens {
				if !yield(p) {
					return
				}
			}
			return
		}
		for _, update := range parts {
			for _, p := range update.Partitions {
				if !yield(int(p)) {
					return
				}
			}
		}
	}
}

func getOwner(table *assignment.Table, p int) Owner {
	spec := table.Worker(table.Holders[p]).GetSpec()
	owner := Owner{Partition: p, Name: table.Name(p), Worker: spec.GetName(), Address: spec.GetAddress()}
	owner.Epoch, owner.Claim = table.FormatToken(table.Tokens[p])
	return owner
}
