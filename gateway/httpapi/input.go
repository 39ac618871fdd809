package httpapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// codec emits zero values, so that partition 0 is present in the output. It decodes
// JSON for every Content-Type, because curl -d sends application/x-www-form-urlencoded.
var codec = &strictJSON{runtime.JSONPb{EmitDefaultValues: true}}

type strictJSON struct{ runtime.JSONPb }

// NewDecoder returns a decoder that rejects unknown fields and trailing data. apiHandler supplies body.
func (*strictJSON) NewDecoder(body io.Reader) runtime.Decoder {
	return runtime.DecoderFunc(func(target any) error {
		return body.(*requestBody).decode(target.(proto.Message)) // every route's body is its whole request
	})
}

type queryKey struct{}

// parseQuery validates the parts of r's query that do not depend on the request type,
// and stores the query in the returned request's context for validateQueryNames.
func parseQuery(r *http.Request, hasBody bool) (*http.Request, error) {
	switch {
	case r.Method == http.MethodGet && hasBody:
		return r, errors.New("a GET takes no body; pass the fields as query parameters")
	case r.URL.RawQuery == "":
		return r, nil
	case r.Method != http.MethodGet:
		return r, errors.New("a POST takes no query parameters; pass the fields in the JSON body")
	}
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return r, fmt.Errorf("the query is malformed (%w); percent-encode its values", err)
	}
	for name, values := range query {
		// A command that contains invalid UTF-8 could not be encoded for the authority.
		if !utf8.ValidString(strings.Join(values, " ")) {
			return r, fmt.Errorf("the query parameter %q is not UTF-8; re-encode it", name)
		}
	}
	if modes := query["mode"]; len(modes) > 0 {
		modes[0] = strings.ToUpper(modes[0])
	}
	r = r.WithContext(context.WithValue(r.Context(), queryKey{}, query))
	r.Form = query // the generated routes read r.Form
	return r, nil
}

// validateQueryNames rejects query parameters that are not fields of request, which the generated routes ignore.
func validateQueryNames(ctx context.Context, request proto.Message) error {
	query, _ := ctx.Value(queryKey{}).(url.Values)
	fields := request.ProtoReflect().Descriptor().Fields()
	for name := range query {
		if fields.ByJSONName(name) == nil && fields.ByTextName(name) == nil {
			return errs.New(pb.Code_INVALID, "unknown query parameter %q; see /openapi.json", name)
		}
	}
	return nil
}
