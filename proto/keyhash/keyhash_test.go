package keyhash

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/cespare/xxhash/v2"
)

// The vectors are for clients in other languages. They come from the reference
// C library, and hash each key's UTF-8 bytes.
func TestFindPartitionMatchesPublishedVectors(t *testing.T) {
	data, err := os.ReadFile("testdata/vectors.json")
	if err != nil {
		t.Fatal(err)
	}
	var vectors []struct {
		Key, Hex, Decimal string
		Partitions        map[int]int
	}
	if err := json.Unmarshal(data, &vectors); err != nil {
		t.Fatal(err)
	}
	published := map[string]string{}
	for _, v := range vectors {
		published[v.Key] = v.Hex
		if hash := xxhash.Sum64String(v.Key); fmt.Sprintf("%016x", hash) != v.Hex || fmt.Sprint(hash) != v.Decimal || len(v.Partitions) == 0 {
			t.Errorf("%+v: the hash is %016x", v, hash)
		}
		for count, expected := range v.Partitions {
			if got := FindPartition(v.Key, count); got != expected {
				t.Errorf("%q of %d: got %d, expected %d", v.Key, count, got, expected)
			}
		}
	}
	for key, expectedHash := range map[string]string{"": "ef46db3751d8e999", "a": "d24ec4f1a98c6e5b", "abc": "44bc2cf5ad770999"} {
		if published[key] != expectedHash {
			t.Errorf("%q is published as %q, not %s", key, published[key], expectedHash)
		}
	}
}
