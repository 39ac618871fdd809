package settings

import (
	"fmt"
	"strings"
)

// ParseTags parses KEY=VALUE entries, and skips empty ones. The edge validates the keys and values.
func ParseTags(entries []string) (map[string]string, error) {
	tags := make(map[string]string)
	for _, entry := range TrimEntries(entries) {
		key, value, hasValue := strings.Cut(entry, "=")
		if !hasValue {
			return nil, fmt.Errorf("the tag %.80q has no '='; write it as KEY=VALUE", entry)
		}
		if earlier, isRepeated := tags[key]; isRepeated && earlier != value {
			return nil, fmt.Errorf("the tag %.80q has two values; give one", key)
		}
		tags[key] = value
	}
	return tags, nil
}

// TrimEntries returns a list flag's entries without surrounding whitespace, and without the empty ones.
func TrimEntries(entries []string) (trimmed []string) {
	for _, entry := range entries {
		if entry = strings.TrimSpace(entry); entry != "" {
			trimmed = append(trimmed, entry)
		}
	}
	return trimmed
}
