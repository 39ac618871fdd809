package membership

import (
	"bytes"
	"compress/flate"
	"errors"
	"fmt"
	"io"
	"sync"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// minCompressedMembers keeps a small cluster's edges from allocating a compressor.
const minCompressedMembers = 16

// compressors holds *flate.Writer values, each of which takes about 1 MiB.
var compressors = sync.Pool{New: func() any {
	writer, _ := flate.NewWriter(nil, flate.BestSpeed) // NewWriter fails only for an invalid level.
	return writer
}}

// compressPage moves a long page's Members to CompressedMembers. The leader sends each member to each
// other member, so the bytes that it sends grow with the square of the cluster size.
func compressPage(page *pb.RosterPage) error {
	if len(page.Members) < minCompressedMembers {
		return nil
	}
	data, err := proto.Marshal(&pb.RosterPage{Members: page.Members})
	if err != nil {
		return err
	}
	var compressed bytes.Buffer
	writer := compressors.Get().(*flate.Writer)
	defer compressors.Put(writer)
	writer.Reset(&compressed)
	_, err = writer.Write(data)
	err = errors.Join(err, writer.Close())
	page.Members, page.CompressedMembers = nil, compressed.Bytes()
	return err
}

// decompressPage reverses compressPage.
func decompressPage(page *pb.RosterPage) error {
	if len(page.CompressedMembers) == 0 {
		return nil
	}
	data, err := io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(page.CompressedMembers)), limits.MessageBytes+1))
	if err != nil {
		return fmt.Errorf("decompressing a roster page: %w", err)
	}
	if len(data) > limits.MessageBytes {
		return fmt.Errorf("a decompressed roster page exceeds the limit of %d bytes", limits.MessageBytes)
	}
	var decoded pb.RosterPage
	err = proto.Unmarshal(data, &decoded)
	page.Members, page.CompressedMembers = decoded.Members, nil
	return err
}
