package command

import (
	"cmp"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

func validateNameBatch[M interface {
	GetGroup() string
	GetNames() []string
}](m M, mode pb.Mode) error {
	if n := len(m.GetNames()); n > limits.NameBatchLength {
		return errs.New(pb.Code_LIMIT, "the command has %d names; the limit is %d, so send them in batches", n, limits.NameBatchLength)
	}
	return cmp.Or(validateGroupName(m, mode), limits.ValidatePartitionNames(m.GetNames()))
}

func validateReportLoad(m *pb.ReportLoad, mode pb.Mode) error {
	if n := len(m.GetPartitions()); len(m.GetTokens()) != n || len(m.GetLoads()) != n {
		return newInvalidError("the load report has %d partitions, %d tokens and %d loads; give equal numbers", n, len(m.GetTokens()), len(m.GetLoads()))
	}
	for _, load := range m.GetLoads() {
		if err := limits.ValidateLoad(load); err != nil {
			return err
		}
	}
	return validateGroupName(m, mode)
}

func validateUpdateWorker(m *pb.UpdateWorker, _ pb.Mode) error {
	if m == nil || m.Weight == nil {
		return nil
	}
	return limits.ValidateWeight(*m.Weight)
}

func validatePartitionResource[M interface{ GetResource() string }](m M, mode pb.Mode) error {
	if err := validateResource(m, mode); err != nil {
		return err
	}
	if _, _, isPartition := resource.Split(m.GetResource()); !isPartition {
		return newInvalidError("%q is not a partition; give GROUP#N or GROUP#NAME", m.GetResource())
	}
	return nil
}

func validateMovePartition(m *pb.MovePartitionRequest, mode pb.Mode) error {
	return cmp.Or(validatePartitionResource(m, mode), limits.ValidateName("worker name", m.GetWorker()))
}

func validateEvictWorker(m *pb.EvictWorkerRequest, mode pb.Mode) error {
	if err := limits.ValidateName("worker name", m.GetWorker()); err != nil || m.GetGroup() == "" {
		return err
	}
	return validateGroupName(m, mode)
}

func validateSetWorkerWeight(m *pb.SetWorkerWeightRequest, mode pb.Mode) error {
	return cmp.Or(validateGroupName(m, mode), limits.ValidateName("worker name", m.GetWorker()), limits.ValidateWeight(m.GetWeight()))
}
