//go:build linux

package main

import (
	"bytes"
	"compress/flate"
	"errors"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// lightRoster is what a light follower keeps of the member list.
type lightRoster struct {
	state                    *pb.ElectionState // has the follower's own entry
	digest, attributesDigest uint64
	initialPages             []*pb.RosterPage
}

// recordPage keeps the digests of a complete change, and before the admission also the page.
func (r *lightRoster) recordPage(page *pb.RosterPage) {
	if r.state.Self.Age == 0 {
		r.initialPages = append(r.initialPages, page)
	}
	if page.Last {
		r.digest, r.attributesDigest = page.Digest, page.AttributesDigest
	}
}

// recordOwnEntry finds this edge's age in initialPages, searching from the youngest member.
func (r *lightRoster) recordOwnEntry() error {
	defer func() { r.initialPages = nil }()
	for _, page := range slices.Backward(r.initialPages) {
		self, err := findMember(page, r.state.Self.Id)
		if err != nil {
			return err
		}
		if self != nil {
			r.state.Self, r.state.Lineage = self, page.Lineage
			break
		}
	}
	if r.state.Self.Age == 0 {
		return errors.New("the roster does not list this edge")
	}
	return nil
}

// findMember returns the entry of page that has id, or nil. It decodes no other compressed entry.
func findMember(page *pb.RosterPage, id string) (*pb.Member, error) {
	if page.CompressedMembers != nil {
		data, err := io.ReadAll(flate.NewReader(bytes.NewReader(page.CompressedMembers)))
		for page = new(pb.RosterPage); err == nil && len(data) > 0 && len(page.Members) == 0; {
			_, _, length := protowire.ConsumeField(data)
			if length < 0 {
				return nil, protowire.ParseError(length)
			}
			if bytes.Contains(data[:length], []byte(id)) {
				err = proto.Unmarshal(data[:length], page)
			}
			data = data[length:]
		}
		if err != nil {
			return nil, err
		}
	}
	if i := slices.IndexFunc(page.Members, func(m *pb.Member) bool { return m.Id == id }); i >= 0 {
		return page.Members[i], nil
	}
	return nil, nil
}
