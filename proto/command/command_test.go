package command

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

const (
	codeOK      = pb.Code_CODE_UNSPECIFIED
	codeInvalid = pb.Code_INVALID
	codeLimit   = pb.Code_LIMIT
)

func parseCommand(t *testing.T, text string) *pb.Command {
	t.Helper()
	c := new(pb.Command)
	if err := prototext.Unmarshal([]byte(text), c); err != nil {
		t.Fatal(err)
	}
	return c
}

func quoteText(n int) string { return `"` + strings.Repeat("x", n) + `"` }

func TestValidateChecksEachLimit(t *testing.T) {
	formatJoin := func(spec, worker string) string {
		return `join{group:"g" spec{` + spec + `} worker{name:"w" ` + worker + `}}`
	}
	name := quoteText(limits.NameBytes)
	rules := strings.Repeat("require:"+name, limits.MaxLabels)
	largestJoin := fmt.Sprintf(`join{group:%s spec{%s} previous{spec{%[2]s}} worker{name:%[1]s address:%[1]s zone:%[1]s revision:%[1]s %[3]s}}`,
		name, rules, strings.Repeat("labels:"+name, limits.MaxLabels))
	for _, c := range []struct {
		text             string
		fenced, tolerant pb.Code
	}{
		{`acquire{name:` + name + ` value:` + quoteText(limits.ValueBytes) + `}`, codeOK, codeInvalid},
		{`acquire{name:"東京/a b"}`, codeOK, codeInvalid},
		{`acquire{name:` + quoteText(limits.NameBytes+1) + `}`, codeLimit, codeInvalid},
		{`acquire{name:"x" value:` + quoteText(limits.ValueBytes+1) + `}`, codeLimit, codeInvalid},
		{`acquire{}`, codeInvalid, codeInvalid},
		{`acquire{name:"g#1"}`, codeInvalid, codeInvalid},
		{`acquire{name:"a\nb"}`, codeInvalid, codeInvalid},
		{`acquire{name:"a\u009bb"}`, codeInvalid, codeInvalid},
		{`release{resource:"g#1"}`, codeOK, codeOK},
		{`release{resource:"g#01"}`, codeOK, codeOK},
		{`release{resource:"g#"}`, codeInvalid, codeInvalid},
		{`release{resource:"g#a#b"}`, codeInvalid, codeInvalid},
		{`release{resource:` + name[:len(name)-1] + `#` + name[1:] + `}`, codeOK, codeOK},
		{`adopt{name:"a#b"}`, codeInvalid, codeInvalid},
		{`add_partitions{group:"g" names:"42" names:"a b" names:"42"}`, codeOK, codeOK},
		{`add_partitions{group:"g" names:""}`, codeInvalid, codeInvalid},
		{`add_partitions{group:"g" names:" a"}`, codeInvalid, codeInvalid},
		{`remove_partitions{group:"g" names:"a\r"}`, codeInvalid, codeInvalid},
		{`remove_partitions{group:"g" ` + strings.Repeat("names:"+name, 1000) + `}`, codeLimit, codeLimit},
		{`add_partitions{group:"g" ` + strings.Repeat(`names:"a" `, limits.NameBatchLength+1) + `}`, codeLimit, codeLimit},
		{`report_load{group:` + name + strings.Repeat(` partitions:99999 tokens:1 loads:0.5`, limits.MaxLoadRows) + `}`, codeOK, codeOK},
		{`report_load{group:"g" partitions:1 tokens:1}`, codeInvalid, codeInvalid},
		{`report_load{group:"g" partitions:1 tokens:1 loads:-1}`, codeInvalid, codeInvalid},
		{`report_load{group:"g" partitions:1 tokens:1 loads:nan}`, codeInvalid, codeInvalid},
		{`report_load{group:"g" partitions:1 tokens:1 loads:inf}`, codeInvalid, codeInvalid},
		{`report_load{group:"g" partitions:1 tokens:1 loads:1e300}`, codeInvalid, codeInvalid},
		{`update_worker{stuck:true}`, codeOK, codeOK},
		{`update_worker{weight:0}`, codeInvalid, codeInvalid},
		{`set_worker_weight{group:"g" worker:"w" weight:2}`, codeOK, codeOK},
		{`set_worker_weight{group:"g" worker:"w"}`, codeInvalid, codeInvalid},
		{`move_partition{resource:"g#a" worker:"w"}`, codeOK, codeOK},
		{`move_partition{resource:"g#a"}`, codeInvalid, codeInvalid},
		{`unpin_partition{resource:"lock"}`, codeInvalid, codeInvalid},
		{`evict_worker{worker:"w"}`, codeOK, codeOK},
		{`evict_worker{group:"g"}`, codeInvalid, codeInvalid},
		{`set_costs{group:"g"}`, codeInvalid, codeInvalid},
		{formatJoin(`named:true partitions:2`, ``), codeInvalid, codeInvalid},
		{formatJoin(`named:true`, `prepare_timeout{seconds:-1}`), codeInvalid, codeInvalid},
		{`release{resource:"#1"}`, codeInvalid, codeInvalid},
		{`check{resource:"g#1"}`, codeOK, codeInvalid},
		{`adopt{}`, codeInvalid, codeOK},
		{`adopt{checkpoint:` + quoteText(limits.ValueBytes+1) + `}`, codeInvalid, codeLimit},
		{`save{resource:"g#1" checkpoint:` + quoteText(limits.ValueBytes+1) + `}`, codeLimit, codeLimit},
		{`once{name:"x"}`, codeInvalid, codeInvalid},
		{`open{name:"a" ttl{seconds:1}}`, codeOK, codeOK},
		{`open{name:"a"}`, codeInvalid, codeInvalid},
		{`open{name:"a" ttl{seconds:9223372036854775807}}`, codeLimit, codeLimit},
		{`open{name:"a" ttl{seconds:1} witness_hash:` + quoteText(32) + `}`, codeOK, codeOK},
		{`open{name:"a" ttl{seconds:1} witness_hash:"short"}`, codeInvalid, codeInvalid},
		{`report_exit{token:` + quoteText(WitnessTokenBytes) + `}`, codeOK, codeOK},
		{`report_exit{}`, codeInvalid, codeInvalid},
		{largestJoin, codeOK, codeOK},
		{`join{group:"g"}`, codeInvalid, codeInvalid},
		{formatJoin(`partitions:100000`, `weight:0.001`), codeOK, codeOK},
		{formatJoin(`partitions:100001`, ``), codeLimit, codeLimit},
		{formatJoin(`quorum:3`, ``), codeInvalid, codeOK},
		{formatJoin(`handoff_timeout{}`, ``), codeInvalid, codeInvalid},
		{formatJoin(`return_delay{seconds:-1}`, ``), codeInvalid, codeInvalid},
		{formatJoin(rules+`require:"more"`, ``), codeLimit, codeLimit},
		{formatJoin(``, `labels:""`), codeInvalid, codeInvalid},
		{formatJoin(``, `weight:0`), codeInvalid, codeInvalid},
		{formatJoin(``, `weight:-1`), codeInvalid, codeInvalid},
		{formatJoin(``, `weight:inf`), codeInvalid, codeInvalid},
		{formatJoin(``, `weight:nan`), codeInvalid, codeInvalid},
		{`plan{group:"g" partitions:1 targets:0}`, codeInvalid, codeInvalid},
		{`plan{}`, codeInvalid, codeInvalid},
		{`locate{group:"g" key:` + quoteText(limits.KeyBytes) + `}`, codeOK, codeOK},
		{`locate{group:"g" key:` + quoteText(limits.KeyBytes+1) + `}`, codeLimit, codeLimit},
		{`resize_group{group:"g" partitions:100001}`, codeLimit, codeLimit},
		{`drain{group:"g"}`, codeInvalid, codeInvalid},
		{`list_locks{}`, codeOK, codeOK},
		{`expire{}`, codeInvalid, codeInvalid},
		{``, codeInvalid, codeInvalid},
	} {
		for mode, expected := range map[pb.Mode]pb.Code{pb.Mode_FENCED: c.fenced, pb.Mode_TOLERANT: c.tolerant} {
			if err := Validate(parseCommand(t, c.text), mode); errs.GetCode(err) != expected || err != nil && strings.Contains(err.Error(), "\n") {
				t.Errorf("%v, %.80s: got %v, expected %v on one line", mode, c.text, err, expected)
			}
		}
	}
	if errs.GetCode(limits.ValidateName("name", "\xff")) != codeInvalid {
		t.Error("a name that is not UTF-8 passed")
	}
}

func TestUnknownFieldsCountTowardsTheLimits(t *testing.T) {
	for _, c := range []struct {
		part     func(*pb.Command) proto.Message
		bytes    int
		expected pb.Code
	}{
		{func(c *pb.Command) proto.Message { return c }, 100, codeOK},
		{func(c *pb.Command) proto.Message { return c }, limits.CommandBytes, codeLimit},
		{func(c *pb.Command) proto.Message { return c.GetJoin().Worker }, 8 << 10, codeLimit},
		{func(c *pb.Command) proto.Message { return c.GetJoin().Spec }, 8 << 10, codeLimit},
	} {
		command := parseCommand(t, `join{group:"g" spec{} worker{name:"w"}}`)
		c.part(command).ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 999, protowire.BytesType), make([]byte, c.bytes)))
		if err := Validate(command, pb.Mode_FENCED); errs.GetCode(err) != c.expected {
			t.Errorf("%d bytes in a %T: got %v, expected %v", c.bytes, c.part(command), err, c.expected)
		}
	}
}

func TestPriorityFavorsKeepingOrEndingLease(t *testing.T) {
	for text, expected := range map[string]Priority{
		`acquire{}`: NewWork, `open{}`: NewWork, `join{}`: NewWork, `list_locks{}`: NewWork, `renew{}`: Renewal,
		`release{}`: Finishing, `attach{}`: Finishing, `session:1 open{}`: Finishing, `join{previous{}}`: Finishing,
	} {
		if got := GetPriority(parseCommand(t, text)); got != expected {
			t.Errorf("%s: got %v, expected %v", text, got, expected)
		}
	}
}

func TestTableHasRowForEveryOperationInSchema(t *testing.T) {
	fields := new(pb.Command).ProtoReflect().Descriptor().Oneofs().ByName("op").Fields()
	if len(operations) != fields.Len() {
		t.Errorf("the table has %d rows, and the schema %d operations", len(operations), fields.Len())
	}
	for i := range fields.Len() {
		if field := fields.Get(i); Lookup(newEmptyCommand(field.Message())) != LookupMessage(field.Message()) {
			t.Errorf("the table has no row for %s", field.Name())
		}
	}
}

func TestEveryNamedOperationReportsNameForPrefixCheck(t *testing.T) {
	// These operations name the session itself, or a lease that the session must already hold.
	exempt := []protoreflect.Name{"open", "release", "once", "save", "adopt", "timer"}
	fields := new(pb.Command).ProtoReflect().Descriptor().Oneofs().ByName("op").Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		for _, name := range []protoreflect.Name{"name", "group", "resource"} {
			if field.Message().Fields().ByName(name) == nil || slices.Contains(exempt, field.Name()) {
				continue
			}
			if got := GetName(parseCommand(t, fmt.Sprintf(`%s{%s:"x"}`, field.Name(), name))); got != "x" {
				t.Errorf("%s with %s set to x reports the name %q", field.Name(), name, got)
			}
		}
	}
}

// newEmptyCommand returns a command whose operation is an empty message of the given type.
func newEmptyCommand(message protoreflect.MessageDescriptor) *pb.Command {
	c := new(pb.Command)
	fields := c.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if fields.Get(i).Message() == message {
			c.ProtoReflect().Mutable(fields.Get(i))
		}
	}
	return c
}
