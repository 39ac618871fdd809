package resource

import (
	"slices"
	"testing"
)

func TestParseNameListCleansInput(t *testing.T) {
	expected := []string{"acme", "big corp", "42"}
	for _, text := range []string{
		"acme\nbig corp\n42",
		"\uFEFFacme\r\nbig corp\r\n42\r\n",
		"acme\rbig corp\r42",
		"\n  acme\t\n\n \nbig corp\u00a0\nacme\n\uFEFF42\n42\n",
	} {
		if actual := ParseNameList(text); !slices.Equal(actual, expected) {
			t.Errorf("%q: got %q, expected %q", text, actual, expected)
		}
	}
}
