package command

import (
	"cmp"
	"crypto/sha256"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

func acceptAll[M any](M, pb.Mode) error { return nil }

func validateGroupName[M interface{ GetGroup() string }](m M, _ pb.Mode) error {
	return limits.ValidateName("group name", m.GetGroup())
}

func validateResource[M interface{ GetResource() string }](m M, _ pb.Mode) error {
	return limits.ValidateResource(m.GetResource())
}

func validatePrefixListing[M interface {
	GetPrefix() string
	GetFrom() string
}](m M, _ pb.Mode) error {
	return cmp.Or(limits.ValidateText("prefix", m.GetPrefix()), limits.ValidateText("page token", m.GetFrom()))
}

func validateOpen(m *pb.Open, _ pb.Mode) error {
	if n := len(m.GetWitnessHash()); n != 0 && n != sha256.Size {
		return newInvalidError("the witness hash has %d bytes; give the %d bytes of the token's SHA-256", n, sha256.Size)
	}
	return cmp.Or(limits.ValidateName("session name", m.GetName()), limits.ValidateTTL(m.GetTtl().AsDuration(), limits.AbsoluteMaxTTL))
}

func validateReportExit(m *pb.ReportExitRequest, _ pb.Mode) error {
	if n := len(m.GetToken()); n != WitnessTokenBytes {
		return newInvalidError("the witness token has %d bytes; give the %d bytes whose hash opened the session", n, WitnessTokenBytes)
	}
	return nil
}

func validateAcquire(m *pb.Acquire, mode pb.Mode) error {
	if mode == pb.Mode_TOLERANT {
		return newInvalidError("locks are always fenced; use a session at the core")
	}
	return cmp.Or(limits.ValidateName("lock name", m.GetName()), limits.ValidateValue("lock's value", m.GetValue()))
}

func validateRelease(m *pb.Release, mode pb.Mode) error {
	return cmp.Or(validateResource(m, mode), limits.ValidateText("error text", m.GetDetail()))
}

func validateCheck(m *pb.CheckRequest, mode pb.Mode) error {
	if mode == pb.Mode_TOLERANT {
		return newInvalidError("claims have no epoch to check; use a fenced group")
	}
	return validateResource(m, mode)
}

func validateOnce(m *pb.Once, _ pb.Mode) error {
	return cmp.Or(limits.ValidateName("lock name", m.GetName()), validateOnceKey(m.GetKey()))
}

func validateOnceKey(key string) error {
	if key == "" {
		return newInvalidError("the key is empty; give one that names the run, such as the date")
	}
	return limits.ValidateText("key", key)
}

func validateListOnceKeys(m *pb.ListOnceKeysRequest, _ pb.Mode) error {
	if m.GetName() == "" {
		return nil
	}
	return limits.ValidateName("job name", m.GetName())
}

func validateDeleteOnceKeys(m *pb.DeleteOnceKeysRequest, _ pb.Mode) error {
	if err := limits.ValidateName("job name", m.GetName()); err != nil || m.Key == nil {
		return err
	}
	return validateOnceKey(m.GetKey())
}

func validateJoin(m *pb.Join, mode pb.Mode) error {
	if n := len(m.GetPrevious().GetDeletedUids()); n > limits.MaxGroupUIDs {
		return newInvalidError("the join lists %d deleted groups, and the limit is %d; pass the last membership unchanged", n, limits.MaxGroupUIDs)
	}
	return cmp.Or(validateGroupName(m, mode), limits.ValidateGroupSpec(m.GetSpec(), mode),
		limits.ValidateGroupSpec(m.GetPrevious().GetSpec(), mode), limits.ValidateWorkerSpec(m.GetWorker()))
}

func validateSave(m *pb.Save, mode pb.Mode) error {
	return cmp.Or(validateResource(m, mode), limits.ValidateValue("checkpoint", m.GetCheckpoint()))
}

func validateAdopt(m *pb.Adopt, mode pb.Mode) error {
	if mode != pb.Mode_TOLERANT {
		return newInvalidError("a lease cannot be adopted; only the core grants one")
	}
	if m.GetName() != "" {
		if err := limits.ValidatePartitionName(m.GetName()); err != nil {
			return err
		}
	}
	return limits.ValidateValue("checkpoint", m.GetCheckpoint())
}

func validatePlan(m *pb.Plan, mode pb.Mode) error {
	if len(m.GetTargets()) != len(m.GetPartitions()) || len(m.GetStandbys()) != len(m.GetPartitions()) {
		return newInvalidError("the plan's columns differ in length")
	}
	return validateGroupName(m, mode)
}

func validateListOverlaps(m *pb.ListOverlapsRequest, _ pb.Mode) error {
	return limits.ValidateText("group name", m.GetGroup())
}

func validateLocate(m *pb.LocateRequest, mode pb.Mode) error {
	if n := len(m.GetKey()); n > limits.KeyBytes {
		return errs.New(pb.Code_LIMIT, "the key has %d bytes; the limit is %d, so hash it in the client", n, limits.KeyBytes)
	}
	return validateGroupName(m, mode)
}

func validateSetGroup(m *pb.SetGroupRequest, mode pb.Mode) error {
	return cmp.Or(validateGroupName(m, mode), limits.ValidateGroupSpec(m.GetSpec(), mode))
}

func validateResizeGroup(m *pb.ResizeGroupRequest, mode pb.Mode) error {
	return cmp.Or(validateGroupName(m, mode), limits.ValidatePartitionCount(m.GetPartitions()))
}

func validateDrain(m *pb.DrainRequest, mode pb.Mode) error {
	return cmp.Or(validateGroupName(m, mode), limits.ValidateName("worker name", m.GetWorker()))
}

func validateRevoke(m *pb.RevokeRequest, mode pb.Mode) error {
	return cmp.Or(validateResource(m, mode), limits.ValidateText("claim", m.GetClaim()))
}
