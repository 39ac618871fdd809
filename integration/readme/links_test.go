package readme

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const root = "../.."

var (
	codeBlockPattern   = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```")
	linkPattern        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	headingPattern     = regexp.MustCompile(`(?m)^#+ (.+)$`)
	punctuationPattern = regexp.MustCompile(`[^\pL\pN _-]`)
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	requireNoError(t, err)
	return string(text)
}

// findOutsideCode returns the first capture of each match of pattern in page, excluding code
// blocks.
func findOutsideCode(t *testing.T, page string, pattern *regexp.Regexp) (found []string) {
	for _, match := range pattern.FindAllStringSubmatch(codeBlockPattern.ReplaceAllString(readFile(t, page), ""), -1) {
		found = append(found, match[1])
	}
	return found
}

// hasAnchor reports whether page has a heading with this anchor, by GitHub's rules.
func hasAnchor(t *testing.T, page, anchor string) bool {
	return slices.ContainsFunc(findOutsideCode(t, page, headingPattern), func(title string) bool {
		return strings.ReplaceAll(punctuationPattern.ReplaceAllString(strings.ToLower(title), ""), " ", "-") == anchor
	})
}

func listPages(t *testing.T) []string {
	found, err := filepath.Glob(root + "/*.md")
	requireNoError(t, err)
	requireNoError(t, filepath.WalkDir(root+"/docs", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			found = append(found, path)
		}
		return err
	}))
	return found
}

func TestEveryRelativeLinkAndAnchorResolves(t *testing.T) {
	for _, page := range listPages(t) {
		for _, target := range findOutsideCode(t, page, linkPattern) {
			if strings.Contains(target, "://") {
				continue
			}
			file, anchor, hasFragment := strings.Cut(target, "#")
			path := page
			if file != "" {
				path = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(path); err != nil {
				t.Errorf("%s links to %s: %v", page, target, err)
			} else if hasFragment && !hasAnchor(t, path, anchor) {
				t.Errorf("%s links to %s, and no heading has that anchor", page, target)
			}
		}
	}
}

func TestReadmeLinksToEveryManualPage(t *testing.T) {
	links := findOutsideCode(t, root+"/README.md", linkPattern)
	manual, err := fs.Glob(os.DirFS(root), "docs/*.md")
	if err != nil || len(manual) == 0 {
		t.Fatalf("the manual has the pages %q (%v)", manual, err)
	}
	for _, page := range manual {
		if !slices.Contains(links, page) {
			t.Errorf("the README has no link to %s", page)
		}
	}
}
