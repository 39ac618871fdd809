package powerloss

import "math/rand/v2"

const (
	sectorSize = 512
	// physicalSectorSize is the range that a torn write destroys, including bytes outside the write.
	physicalSectorSize = 4096
)

// inode is a file's durable contents, and the writes since its last sync.
type inode struct {
	durable  []byte
	unsynced []extent
}

type extent struct {
	offset int
	data   []byte
}

func (n *inode) applyExtent(offset int, data []byte) {
	n.durable = append(n.durable, make([]byte, max(0, offset+len(data)-len(n.durable)))...)
	copy(n.durable[offset:], data)
}

func (n *inode) applyAll() {
	for _, e := range n.unsynced {
		n.applyExtent(e.offset, e.data)
	}
	n.unsynced = nil
}

// applyPartially applies the unsynced writes in random order. Each is dropped, complete, missing some
// sectors, or complete except for one physical sector of random bytes.
func (n *inode) applyPartially(random *rand.Rand) {
	for _, i := range random.Perm(len(n.unsynced)) {
		switch e := n.unsynced[i]; random.IntN(5) {
		case 0:
			n.applyExtent(e.offset, e.data)
		case 1:
			for start := 0; start < len(e.data); {
				end := min(len(e.data), start+sectorSize-(e.offset+start)%sectorSize)
				if random.IntN(2) == 0 {
					n.applyExtent(e.offset+start, e.data[start:end])
				}
				start = end
			}
		case 2:
			n.applyExtent(e.offset, e.data)
			start := (e.offset + random.IntN(max(1, len(e.data)))) / physicalSectorSize * physicalSectorSize
			for offset := start; offset < min(start+physicalSectorSize, len(n.durable)); offset++ {
				n.durable[offset] = byte(random.Uint32())
			}
		}
	}
	n.unsynced = nil
}
