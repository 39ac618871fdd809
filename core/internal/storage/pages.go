package storage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"os"
	"slices"
)

// Version 2 of Bolt's file format, whose integers are in native byte order.
const (
	pageHeaderSize   = 16 // id (8), flags (2), element count (2), overflow page count (4)
	elementSize      = 16
	bucketHeaderSize = 16 // root page id (8), sequence (8)
	metaSize         = 64 // the last 8 bytes are an FNV-1a checksum

	branchFlag   = 0x01
	leafFlag     = 0x02
	freelistFlag = 0x10
	bucketFlag   = 0x01 // of a leaf element

	noFreelist = math.MaxUint64
)

var byteOrder = binary.NativeEndian

// pageVerifier checks the structure of a Bolt file, with bounds checks on every
// access. Bolt's own check trusts page contents, and panics in a goroutine of its own.
type pageVerifier struct {
	file       *os.File
	pageSize   uint64
	referenced []bool // by page id, up to the high-water mark
}

// pageElement has a childID on a branch page, and flags and a value on a leaf page.
type pageElement struct {
	key, value []byte
	flags      uint32
	childID    uint64
}

// verifyPages returns an error unless Bolt can traverse and modify the file at
// path. The caller must hold the file's lock.
func verifyPages(path string, pageSize int) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	stat, err := file.Stat()
	if err != nil {
		return err
	}
	v := &pageVerifier{file: file, pageSize: uint64(pageSize)}
	meta, err := v.readLatestMeta()
	if err != nil {
		return err
	}
	rootID, freelistID, pageCount := byteOrder.Uint64(meta[16:]), byteOrder.Uint64(meta[32:]), byteOrder.Uint64(meta[40:])
	if filePageCount := uint64(stat.Size()) / v.pageSize; pageCount > filePageCount {
		return fmt.Errorf("it has %d of its %d pages", filePageCount, pageCount)
	}
	v.referenced = make([]bool, pageCount)
	if _, _, err := v.verifyTree(rootID, v.verifyBucket); err != nil || freelistID == noFreelist {
		return err
	}
	return v.verifyFreelist(freelistID)
}

// readLatestMeta requires both meta pages to be valid. If one were corrupt, Bolt would use the other, and
// so discard the last transaction, which may have been acknowledged.
func (v *pageVerifier) readLatestMeta() (latest []byte, err error) {
	for id := range uint64(2) {
		meta := make([]byte, metaSize)
		if _, err := v.file.ReadAt(meta, int64(id*v.pageSize+pageHeaderSize)); err != nil {
			return nil, err
		}
		sum := fnv.New64a()
		_, _ = sum.Write(meta[:metaSize-8]) // never fails
		if sum.Sum64() != byteOrder.Uint64(meta[metaSize-8:]) {
			return nil, fmt.Errorf("meta page %d: %w", id, ErrChecksum)
		}
		if latest == nil || byteOrder.Uint64(meta[48:]) > byteOrder.Uint64(latest[48:]) { // transaction ids
			latest = meta
		}
	}
	return latest, nil
}

func (v *pageVerifier) markReferenced(id uint64) error {
	if id < 2 || id >= uint64(len(v.referenced)) || v.referenced[id] {
		return fmt.Errorf("page %d is out of range or referenced twice", id)
	}
	v.referenced[id] = true
	return nil
}

// readPage returns a page with its overflow pages, and marks them all referenced.
func (v *pageVerifier) readPage(id uint64) ([]byte, error) {
	if err := v.markReferenced(id); err != nil {
		return nil, err
	}
	page := make([]byte, v.pageSize)
	if _, err := v.file.ReadAt(page, int64(id*v.pageSize)); err != nil {
		return nil, err
	}
	if headerID := byteOrder.Uint64(page); headerID != id {
		return nil, fmt.Errorf("page %d has id %d in its header", id, headerID)
	}
	overflowCount := uint64(byteOrder.Uint32(page[12:]))
	for i := range overflowCount {
		if err := v.markReferenced(id + 1 + i); err != nil {
			return nil, err
		}
	}
	page = slices.Concat(page, make([]byte, overflowCount*v.pageSize))
	_, err := v.file.ReadAt(page[v.pageSize:], int64((id+1)*v.pageSize))
	return page, err
}

// parseElements relies on Bolt writing keys and values contiguously after the
// element headers, in key order, into a zeroed buffer.
func parseElements(page []byte) (elements []pageElement, isLeaf bool, err error) {
	flags, count := byteOrder.Uint16(page[8:]), uint64(byteOrder.Uint16(page[10:]))
	offset := pageHeaderSize + count*elementSize
	isLeaf = flags == leafFlag
	hasData := slices.ContainsFunc(page[pageHeaderSize:], func(b byte) bool { return b != 0 })
	if !isLeaf && flags != branchFlag || offset > uint64(len(page)) || count == 0 && (hasData || !isLeaf) {
		return nil, false, fmt.Errorf("invalid header: flags %#x, %d elements", flags, count)
	}
	for i := range count {
		start := pageHeaderSize + i*elementSize
		getField := func(index uint64) uint64 { return uint64(byteOrder.Uint32(page[start+4*index:])) }
		element := pageElement{childID: byteOrder.Uint64(page[start+8:])}
		position, keySize, valueSize := getField(0), getField(1), uint64(0)
		if isLeaf {
			element = pageElement{flags: uint32(getField(0))}
			position, keySize, valueSize = getField(1), getField(2), getField(3)
		}
		end := offset + keySize + valueSize
		if start+position != offset || keySize == 0 || end > uint64(len(page)) {
			return nil, false, fmt.Errorf("element %d has an invalid position or size", i)
		}
		element.key, element.value, offset = page[offset:offset+keySize], page[offset+keySize:end], end
		if i > 0 && bytes.Compare(elements[i-1].key, element.key) >= 0 {
			return nil, false, fmt.Errorf("element %d is out of order", i)
		}
		elements = append(elements, element)
	}
	return elements, isLeaf, nil
}

// verifyTree checks the subtree at page id, and returns its first and last keys.
func (v *pageVerifier) verifyTree(id uint64, verifyLeaf func(pageElement) error) (firstKey, lastKey []byte, err error) {
	page, err := v.readPage(id)
	if err != nil {
		return nil, nil, err
	}
	elements, isLeaf, err := parseElements(page)
	if err != nil {
		return nil, nil, fmt.Errorf("page %d: %w", id, err)
	}
	for i, element := range elements {
		childFirstKey, childLastKey := element.key, element.key
		if isLeaf {
			err = verifyLeaf(element)
		} else {
			childFirstKey, childLastKey, err = v.verifyTree(element.childID, verifyLeaf)
		}
		if err != nil {
			return nil, nil, err
		}
		if !bytes.Equal(childFirstKey, element.key) || bytes.Compare(lastKey, element.key) >= 0 {
			return nil, nil, fmt.Errorf("page %d: the key of element %d does not match page %d", id, i, element.childID)
		}
		firstKey, lastKey = elements[0].key, childLastKey
	}
	return firstKey, lastKey, nil
}

// verifyBucket checks an element of the root bucket, and the bucket that it holds.
func (v *pageVerifier) verifyBucket(bucket pageElement) error {
	isLog := bytes.Equal(bucket.key, logBucket)
	if bucket.flags != bucketFlag || len(bucket.value) < bucketHeaderSize || !isLog && !bytes.Equal(bucket.key, stableBucket) {
		return errors.New("its root page has a malformed bucket")
	}
	verifyLeaf := func(element pageElement) error {
		if element.flags != 0 || isLog && len(element.key) != 8 {
			return fmt.Errorf("bucket %s has a malformed element", bucket.key)
		}
		return nil
	}
	rootID, inlinePage := byteOrder.Uint64(bucket.value), bucket.value[bucketHeaderSize:]
	if rootID != 0 && len(inlinePage) == 0 {
		_, _, err := v.verifyTree(rootID, verifyLeaf)
		return err
	}
	if rootID != 0 || len(inlinePage) < pageHeaderSize || byteOrder.Uint64(inlinePage) != 0 || byteOrder.Uint16(inlinePage[8:]) != leafFlag {
		return fmt.Errorf("bucket %s has a malformed header", bucket.key)
	}
	elements, _, err := parseElements(inlinePage)
	if err != nil {
		return fmt.Errorf("bucket %s: %w", bucket.key, err)
	}
	for _, element := range elements {
		if err := verifyLeaf(element); err != nil {
			return err
		}
	}
	return nil
}

// verifyFreelist checks that no free page is in use. Only a new file, or one
// that Bolt's own tools have written, stores a freelist.
func (v *pageVerifier) verifyFreelist(id uint64) error {
	page, err := v.readPage(id)
	if err != nil {
		return err
	}
	count, ids := uint64(byteOrder.Uint16(page[10:])), page[pageHeaderSize:]
	if count == math.MaxUint16 { // the count is then the first element
		count, ids = byteOrder.Uint64(ids), ids[8:]
	}
	if byteOrder.Uint16(page[8:]) != freelistFlag || count > uint64(len(ids)/8) {
		return fmt.Errorf("freelist page %d has an invalid header", id)
	}
	for i := range count {
		if err := v.markReferenced(byteOrder.Uint64(ids[8*i:])); err != nil {
			return fmt.Errorf("freelist page %d: %w", id, err)
		}
	}
	return nil
}
