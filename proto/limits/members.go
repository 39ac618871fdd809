package limits

import (
	"maps"
	"slices"
	"strings"
)

// Limits on one edge's roles and tags. Every edge stores those of every other.
const (
	MaxRoles       = 16
	MaxTags        = 32
	MemberKeyBytes = 64      // the bytes of a role, or of a tag's key
	TagsBytes      = 1 << 10 // the sum of an edge's tag keys and values
)

// ValidateRole checks the name of a member role.
func ValidateRole(role string) error { return validateMemberKey("role", role) }

// ValidateTagKey checks the key of a member's tag.
func ValidateTagKey(key string) error { return validateMemberKey("tag key", key) }

func validateMemberKey(fieldName, key string) error {
	isInvalid := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("-_./:", r)
	}
	if len(key) > MemberKeyBytes {
		return newLimitError("the %s %.20q… has %d bytes; shorten it to the limit of %d", fieldName, key, len(key), MemberKeyBytes)
	}
	if key == "" || strings.ContainsFunc(key, isInvalid) {
		return newInvalidError("the %s %q is malformed; use 1 to %d ASCII letters, digits and - _ . / :", fieldName, key, MemberKeyBytes)
	}
	return nil
}

// ValidateRoles checks an edge's roles.
func ValidateRoles(roles []string) error {
	if len(roles) > MaxRoles {
		return newLimitError("%d roles is above the limit of %d; use fewer", len(roles), MaxRoles)
	}
	for _, role := range roles {
		if err := ValidateRole(role); err != nil {
			return err
		}
	}
	return nil
}

// ValidateTags checks an edge's tags. A value may be empty.
func ValidateTags(tags map[string]string) error {
	if len(tags) > MaxTags {
		return newLimitError("%d tags is above the limit of %d; use fewer", len(tags), MaxTags)
	}
	byteCount := 0
	for _, key := range slices.Sorted(maps.Keys(tags)) {
		if err := ValidateTagKey(key); err != nil {
			return err
		}
		if err := ValidateText("value of the tag "+key, tags[key]); err != nil {
			return err
		}
		byteCount += len(key) + len(tags[key])
	}
	if byteCount > TagsBytes {
		return newLimitError("the tags have %d bytes of keys and values; shorten them to the limit of %d", byteCount, TagsBytes)
	}
	return nil
}
