package fence

import (
	"fmt"
	"net/http"
	"net/url"
	"strconv"
)

// The HTTP headers that carry a token. In lower case they are the gRPC metadata keys.
const (
	ResourceHeader = "Doyen-Resource" // percent-encoded
	EpochHeader    = "Doyen-Epoch"    // decimal

	// GroupEpochHeader is decimal. Absent or empty, it means 0.
	GroupEpochHeader = "Doyen-Group-Epoch"

	// NamedHeader is "true" if Token.Named is set.
	NamedHeader = "Doyen-Named"

	// HighestHeader is set on a rejection, to the epoch that superseded the token's.
	HighestHeader = "Doyen-Highest-Epoch"
)

// encodeHeaders returns the header values. groupEpoch is "" if GroupEpoch is 0.
func (t Token) encodeHeaders() (resource, epoch, groupEpoch string) {
	if t.GroupEpoch != 0 {
		groupEpoch = strconv.FormatUint(t.GroupEpoch, 10)
	}
	return url.PathEscape(t.Resource), strconv.FormatUint(t.Epoch, 10), groupEpoch
}

func decodeHeader(header http.Header) (Token, error) {
	token, err := decodeToken(header.Values(ResourceHeader), header.Values(EpochHeader), header.Values(GroupEpochHeader))
	token.Named = header.Get(NamedHeader) == "true"
	return token, err
}

// decodeToken reads a token from all the values of its headers.
func decodeToken(resources, epochs, groupEpochs []string) (Token, error) {
	if len(resources) != 1 || len(epochs) != 1 {
		return Token{}, fmt.Errorf("%w: send %s and %s once each", ErrInvalidToken, ResourceHeader, EpochHeader)
	}
	resource, err := url.PathUnescape(resources[0])
	if err != nil {
		return Token{}, fmt.Errorf("%w: %s has a stray %%; percent-encode it", ErrInvalidToken, ResourceHeader)
	}
	epoch, err := strconv.ParseUint(epochs[0], 10, 64)
	if err != nil {
		return Token{}, fmt.Errorf("%w: %s is not a decimal number; send the lease's epoch", ErrInvalidToken, EpochHeader)
	}
	token := Token{Resource: resource, Epoch: epoch}
	if len(groupEpochs) > 1 {
		return Token{}, fmt.Errorf("%w: send %s at most once", ErrInvalidToken, GroupEpochHeader)
	}
	if len(groupEpochs) == 1 && groupEpochs[0] != "" {
		token.GroupEpoch, err = strconv.ParseUint(groupEpochs[0], 10, 64)
		if err != nil {
			return Token{}, fmt.Errorf("%w: %s is not a decimal number; send the lease's group epoch", ErrInvalidToken, GroupEpochHeader)
		}
	}
	return token, token.validate()
}
