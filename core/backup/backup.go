// Package backup owns the format of a core's backup file, which cores write and
// restore and the command line verifies. It treats the ledger's state as opaque
// bytes. It is not stable API, though the format is.
//
// A file is the 8 bytes "DOYENBAK", the format version, a frame holding the
// Header as JSON, frames holding the state, an empty frame, and the SHA-256 of
// all preceding bytes. A frame is a length and that many bytes. Numbers are
// 32-bit and big-endian.
package backup

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"
)

const (
	magic        = "DOYENBAK"
	version      = 1
	maxFrameSize = 256 << 10
)

// Errors with which Read rejects a file.
var (
	ErrForeign   = errors.New("not a Doyen backup: make one with `doyen core backup`")
	ErrNewer     = errors.New("the backup is in a newer format: use the Doyen release that wrote it")
	ErrTruncated = errors.New("the backup is truncated: copy it again or use another")
	ErrCorrupt   = errors.New("the backup is damaged: copy it again or use another")
)

// Header identifies a backup's cluster, time and ledger format.
type Header struct {
	Cluster   string    `json:"cluster"`
	ClusterID string    `json:"cluster_id"`
	Taken     time.Time `json:"taken"`
	// Format is the ledger format that a core needs to load the state.
	Format uint32 `json:"format"`
}

// Info describes a backup that has been verified.
type Info struct {
	Header
	Size   int64  `json:"size"`     // file size in bytes
	SHA256 string `json:"checksum"` // the file's trailing checksum, in hexadecimal
}

// Write writes a backup of the state that encode produces.
func Write(w io.Writer, header Header, encode func(io.Writer) error) error {
	headerJSON, err := json.Marshal(header)
	if err != nil {
		return err
	}
	sum := sha256.New()
	hashedWriter := io.MultiWriter(w, sum)
	if _, err := hashedWriter.Write(appendFrame(binary.BigEndian.AppendUint32([]byte(magic), version), headerJSON)); err != nil {
		return err
	}
	state := bufio.NewWriterSize(frameWriter{hashedWriter}, maxFrameSize)
	if err := encode(state); err != nil {
		return err
	}
	if err := state.Flush(); err != nil {
		return err
	}
	if _, err := hashedWriter.Write(appendFrame(nil, nil)); err != nil {
		return err
	}
	_, err = w.Write(sum.Sum(nil))
	return err
}

// frameWriter splits each write into non-empty frames.
type frameWriter struct{ w io.Writer }

func (f frameWriter) Write(p []byte) (int, error) {
	for frame := range slices.Chunk(p, maxFrameSize) {
		if _, err := f.w.Write(appendFrame(nil, frame)); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func appendFrame(buffer, frame []byte) []byte {
	return append(binary.BigEndian.AppendUint32(buffer, uint32(len(frame))), frame...)
}

// Verify validates the backup in r, and discards its state.
func Verify(r io.Reader) (Info, error) { return Read(r, io.Discard) }

// Read verifies the backup in r and copies its state to w. The checksum comes last, so the data written to w
// is valid only if Read succeeds.
func Read(r io.Reader, w io.Writer) (Info, error) {
	sum := sha256.New()
	in := &frameReader{r: io.TeeReader(r, sum)}
	header, err := in.readHeader()
	if err != nil {
		return Info{}, err
	}
	info := Info{Header: header}
	for {
		frame, err := in.readFrame()
		if err != nil {
			return Info{}, err
		}
		if len(frame) == 0 {
			break
		}
		if _, err := w.Write(frame); err != nil {
			return Info{}, err
		}
	}
	expected := sum.Sum(nil)
	actual, err := in.readBytes(sha256.Size)
	if err != nil {
		return Info{}, err
	}
	if !bytes.Equal(actual, expected) {
		return Info{}, fmt.Errorf("%w (its checksum does not match)", ErrCorrupt)
	}
	switch _, err := in.readBytes(1); {
	case err == nil:
		return Info{}, fmt.Errorf("%w (data follows its checksum)", ErrCorrupt)
	case !errors.Is(err, ErrTruncated):
		return Info{}, err
	}
	info.Size, info.SHA256 = in.size, hex.EncodeToString(expected)
	return info, nil
}

type frameReader struct {
	r    io.Reader
	buf  []byte
	size int64
}

// readBytes returns the next n bytes, or the available bytes and an error. The slice is valid until the
// next call.
func (in *frameReader) readBytes(n int) ([]byte, error) {
	in.buf = slices.Grow(in.buf[:0], n)[:n]
	n, err := io.ReadFull(in.r, in.buf)
	in.size += int64(n)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = ErrTruncated
	}
	return in.buf[:n], err
}

func (in *frameReader) readUint32() (uint32, error) {
	b, err := in.readBytes(4)
	if err != nil {
		return 0, err
	}
	return binary.BigEndian.Uint32(b), nil
}

func (in *frameReader) readHeader() (Header, error) {
	prefix, err := in.readBytes(len(magic))
	if !bytes.HasPrefix([]byte(magic), prefix) {
		return Header{}, ErrForeign
	}
	if err != nil {
		return Header{}, err
	}
	fileVersion, err := in.readUint32()
	if err != nil {
		return Header{}, err
	}
	if fileVersion > version {
		return Header{}, fmt.Errorf("%w (format %d; this release reads %d)", ErrNewer, fileVersion, version)
	}
	frame, err := in.readFrame()
	if err != nil {
		return Header{}, err
	}
	var header Header
	if err := json.Unmarshal(frame, &header); err != nil {
		return Header{}, fmt.Errorf("%w (its header is unreadable)", ErrCorrupt)
	}
	return header, nil
}

func (in *frameReader) readFrame() ([]byte, error) {
	n, err := in.readUint32()
	if err != nil {
		return nil, err
	}
	if n > maxFrameSize {
		return nil, fmt.Errorf("%w (a frame is too long)", ErrCorrupt)
	}
	return in.readBytes(int(n))
}
