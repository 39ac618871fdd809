package transport

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// A request may decode to baseDecodedBytes plus maxExpansion times its length. Valid commands expand
// by less than that factor, and empty messages by 64.
const (
	baseDecodedBytes = 1 << 20
	maxExpansion     = 24
)

// maxUncheckedBytes is the length up to which no request can exceed a limit: an element takes at least 2 bytes.
const maxUncheckedBytes = 2 * min(limits.MaxListLength, baseDecodedBytes/limits.DecodedMessageBytes)

// checkRequest returns an error if data, an encoded message of type descriptor, has a list
// longer than maxListLength, or would take too much memory to decode.
func checkRequest(data []byte, descriptor protoreflect.MessageDescriptor, maxListLength int) error {
	return newRequestScanner(len(data), maxListLength).scanMessage(data, descriptor)
}

func newRequestScanner(encodedBytes, maxListLength int) *requestScanner {
	return &requestScanner{maxListLength: maxListLength, maxDecodedBytes: baseDecodedBytes + maxExpansion*encodedBytes}
}

type requestScanner struct {
	maxListLength, maxDecodedBytes int
	decodedBytes                   int
}

// scanMessage recurses no deeper than the schema, in which no request contains its own type.
func (s *requestScanner) scanMessage(data []byte, descriptor protoreflect.MessageDescriptor) error {
	fields := descriptor.Fields()
	listLengths := map[protowire.Number]int{}
	for len(data) > 0 {
		number, wireType, fieldLength := protowire.ConsumeField(data)
		if fieldLength < 0 {
			return protowire.ParseError(fieldLength)
		}
		encodedField := data[:fieldLength]
		data = data[fieldLength:]
		if wireType != protowire.BytesType {
			continue
		}
		field := fields.ByNumber(number)
		if field == nil {
			continue
		}
		if field.IsList() {
			listLengths[number]++
			if listLengths[number] > s.maxListLength {
				return errs.New(pb.Code_LIMIT, "%s is longer than the limit of %d elements; send fewer", field.FullName(), s.maxListLength)
			}
		}
		if err := s.scanField(encodedField, field); err != nil {
			return err
		}
	}
	return nil
}

// scanField counts the decoded size of a well-formed, length-delimited field, which starts with its tag.
func (s *requestScanner) scanField(encodedField []byte, field protoreflect.FieldDescriptor) error {
	if field.Message() != nil {
		s.decodedBytes += limits.DecodedMessageBytes
	} else if field.IsList() {
		s.decodedBytes += limits.DecodedStringBytes
	}
	if s.decodedBytes > s.maxDecodedBytes {
		return errs.New(pb.Code_LIMIT, "the request exceeds the limit of %d decoded bytes at %s; omit empty messages", s.maxDecodedBytes, field.FullName())
	}
	if field.Message() == nil {
		return nil
	}
	_, _, tagLength := protowire.ConsumeTag(encodedField)
	value, _ := protowire.ConsumeBytes(encodedField[tagLength:])
	return s.scanMessage(value, field.Message())
}
