package httpapi

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"io"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

// decodingBytesPerValue is what protojson allocates for a value and its name, and then discards.
const decodingBytesPerValue = 128

// jsonShape counts the parts of a JSON text.
type jsonShape struct {
	valueCount   int // at any depth, excluding the names of members
	objectCount  int
	elementCount int // of arrays
}

// estimateRetainedBytes estimates the size of the decoded message, excluding the contents of strings.
func (s jsonShape) estimateRetainedBytes() int {
	return s.objectCount*limits.DecodedMessageBytes + s.elementCount*limits.DecodedStringBytes
}

// estimateDecodingBytes is estimateRetainedBytes plus the decoder's temporary allocations.
func (s jsonShape) estimateDecodingBytes() int {
	return s.estimateRetainedBytes() + s.valueCount*decodingBytesPerValue
}

func newSyntaxError(cause error) *errs.Error {
	return errs.New(pb.Code_INVALID, "the body is not this call's JSON (%v); see /openapi.json", cause)
}

// scanJSON checks the syntax, depth and lengths of data without decoding it, and stops at the first
// violation. It converts the values of enum fields to upper case in place.
func scanJSON(data []byte) (shape jsonShape, _ *errs.Error) {
	// The decoder reads a bytes.Buffer without copying it. protojson rejects duplicate names.
	decoder := jsontext.NewDecoder(bytes.NewBuffer(data), jsontext.AllowDuplicateNames(true))
	for isEnumValue := false; ; {
		parentKind, index := decoder.StackIndex(decoder.StackDepth())
		startOffset := decoder.InputOffset()
		token, err := decoder.ReadToken()
		if errors.Is(err, io.EOF) {
			return shape, nil
		} else if err != nil {
			return shape, newSyntaxError(err)
		}
		kind, text := token.Kind(), data[startOffset:decoder.InputOffset()] // text includes the preceding separator
		if kind == '}' || kind == ']' {
			continue
		}
		if parentKind == '{' && index%2 == 0 {
			name := text[bytes.IndexByte(text, '"'):]
			isEnumValue = string(name) == `"mode"` || string(name) == `"ended"`
			continue
		}
		if isEnumValue && kind == '"' && !bytes.Contains(text, []byte(`\`)) {
			convertToUpperCase(text)
		}
		isEnumValue = false
		shape.valueCount++
		if kind == '{' {
			shape.objectCount++
		}
		if parentKind == '[' {
			shape.elementCount++
		}
		switch {
		case parentKind == '[' && index >= limits.MaxListLength:
			return shape, errs.New(pb.Code_LIMIT, "a list in the body is longer than the limit of %d elements; send fewer", limits.MaxListLength)
		case shape.valueCount > limits.MaxJSONValues:
			return shape, errs.New(pb.Code_LIMIT, "the body has more values than the limit of %d; send fewer", limits.MaxJSONValues)
		case decoder.StackDepth() > limits.MaxJSONDepth:
			return shape, errs.New(pb.Code_LIMIT, "the body is nested deeper than the limit of %d; see /openapi.json", limits.MaxJSONDepth)
		}
	}
}

// convertToUpperCase converts the ASCII letters in text.
func convertToUpperCase(text []byte) {
	for i, character := range text {
		if 'a' <= character && character <= 'z' {
			text[i] -= 'a' - 'A'
		}
	}
}
