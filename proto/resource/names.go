package resource

import (
	"strings"
	"unicode"
)

const byteOrderMark = '\uFEFF'

// TrimName removes white space and byte order marks from both ends of name.
func TrimName(name string) string {
	return strings.TrimFunc(name, func(r rune) bool { return unicode.IsSpace(r) || r == byteOrderMark })
}

// ParseNameList returns the cleaned names in text, which has one on each line.
func ParseNameList(text string) []string {
	return CleanNames(strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' }))
}

// CleanNames returns the distinct, trimmed, non-empty elements of names, in order of first occurrence.
func CleanNames(names []string) []string {
	cleaned, isSeen := make([]string, 0, len(names)), make(map[string]bool, len(names))
	for _, name := range names {
		if name = TrimName(name); name != "" && !isSeen[name] {
			cleaned, isSeen[name] = append(cleaned, name), true
		}
	}
	return cleaned
}

// DiffNames returns the names to add to and remove from current to make it equal expected. Neither list
// may have duplicates.
func DiffNames(current, expected []string) (added, removed []string) {
	return subtractNames(expected, current), subtractNames(current, expected)
}

func subtractNames(names, excluded []string) (remaining []string) {
	isExcluded := make(map[string]bool, len(excluded))
	for _, name := range excluded {
		isExcluded[name] = true
	}
	for _, name := range names {
		if !isExcluded[name] {
			remaining = append(remaining, name)
		}
	}
	return remaining
}
