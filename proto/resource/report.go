package resource

import (
	"fmt"
	"strconv"
	"strings"
)

const reportPrefix = "report-"

// FormatReportID formats the id of an overlap report.
func FormatReportID(id uint64) string { return fmt.Sprintf("%s%016x", reportPrefix, id) }

// IsReportID reports whether text is a result of FormatReportID.
func IsReportID(text string) bool {
	id, err := strconv.ParseUint(strings.TrimPrefix(text, reportPrefix), 16, 64)
	return err == nil && FormatReportID(id) == text
}
