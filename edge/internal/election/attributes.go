package election

import (
	"maps"
	"slices"
	"strings"
)

// Attributes are the properties that a member declares about itself. They are immutable and
// comparable. Only that member increments Version, so the higher Version is the later one.
type Attributes struct {
	Version    uint64 // 0 if the attributes are unknown
	IsEmbedded bool

	roles string // sorted, one on each line
	tags  string // sorted by key, KEY=VALUE on each line
}

// WithRoles returns a copy of a with the given roles, which must not contain a newline.
func (a Attributes) WithRoles(roles []string) Attributes {
	a.roles = strings.Join(slices.Compact(slices.Sorted(slices.Values(roles))), "\n")
	return a
}

// WithTags returns a copy of a with the given tags, which must not contain a newline, or '=' in a key.
func (a Attributes) WithTags(tags map[string]string) Attributes {
	var lines []string
	for _, key := range slices.Sorted(maps.Keys(tags)) {
		lines = append(lines, key+"="+tags[key])
	}
	a.tags = strings.Join(lines, "\n")
	return a
}

// Roles returns a sorted copy of the roles, or nil if there are none.
func (a Attributes) Roles() []string {
	if a.roles == "" {
		return nil
	}
	return strings.Split(a.roles, "\n")
}

// HasRole reports whether Roles includes role.
func (a Attributes) HasRole(role string) bool {
	for line := range strings.Lines(a.roles) {
		if strings.TrimSuffix(line, "\n") == role {
			return true
		}
	}
	return false
}

// Tags returns a copy of the tags, or nil if there are none.
func (a Attributes) Tags() map[string]string {
	if a.tags == "" {
		return nil
	}
	tags := make(map[string]string)
	for line := range strings.SplitSeq(a.tags, "\n") {
		key, value, _ := strings.Cut(line, "=")
		tags[key] = value
	}
	return tags
}
