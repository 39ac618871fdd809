package assignment

import pb "github.com/doyen/doyen/proto/doyen/v1"

// Roster is a group and its workers, without the partition columns. It converts a revision's rows to
// owners with memory that is independent of the partition count.
type Roster struct{ table Table }

// Apply applies one revision, which a Table must already have accepted.
func (r *Roster) Apply(parts []*pb.Update) {
	for _, u := range parts {
		r.table.applyHeader(u)
	}
}

// Revision returns the last revision applied.
func (r *Roster) Revision() uint64 { return r.table.Revision }

// Group returns the group's own state, or nil if there is no such group.
func (r *Roster) Group() *pb.Group { return r.table.Group }

// PartitionCount is 0 if there is no such group, or if it is named.
func (r *Roster) PartitionCount() uint32 { return r.table.Group.GetSpec().GetPartitions() }

// CountRows returns the number of partitions in one revision.
func CountRows(parts []*pb.Update) (rowCount int) {
	for _, u := range parts {
		rowCount += len(u.Partitions)
	}
	return rowCount
}

// BuildOwners returns the rows from startRow up to endRow of parts, the last revision applied.
func (r *Roster) BuildOwners(parts []*pb.Update, startRow, endRow int) []*pb.Owner {
	owners := make([]*pb.Owner, 0, endRow-startRow)
	for _, u := range parts {
		columns := r.table
		columns.Holders, columns.Targets, columns.Standbys, columns.Tokens, columns.Revoking = u.Holders, u.Targets, u.Heirs, getTokens(u), u.Revoking
		columns.Names, columns.Costs, columns.Pins, columns.Flags = u.Names, u.Costs, u.Pins, u.Flags
		for row := max(0, startRow); row < min(endRow, len(u.Partitions)); row++ {
			owner := columns.BuildOwner(row)
			owner.Partition = u.Partitions[row]
			owners = append(owners, owner)
		}
		startRow, endRow = startRow-len(u.Partitions), endRow-len(u.Partitions)
	}
	return owners
}
