package main

import (
	"fmt"
	"io"
	"testing"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestAdviceExistsForEveryCause(t *testing.T) {
	for number, name := range pb.Cause_name {
		if number != 0 && adviceByCause[pb.Cause(number)] == "" {
			t.Errorf("adviceByCause has no entry for %s", name)
		}
	}
}

func TestFormatErrorWithAdviceReplacesOnlyKnownNextStep(t *testing.T) {
	newError := func(cause pb.Cause) error {
		return fmt.Errorf("get: %w; done", errs.New(pb.Code_NOT_FOUND, `no group "a; b"; list the groups`).WithCause(cause))
	}
	for err, expected := range map[error]string{
		newError(pb.Cause_CAUSE_GROUP_NOT_FOUND): "get: no group \"a; b\"; `doyen groups` lists them; done",
		newError(9999):                           `get: no group "a; b"; list the groups; done`,
		io.EOF:                                   "EOF",
	} {
		if actual := formatErrorWithAdvice(err); actual != expected {
			t.Errorf("got %q, expected %q", actual, expected)
		}
	}
}
