package view

import (
	"io"

	"egress-guard/userspace/cli/doctor"
)

// Findings shows each finding, with its fix beneath it.
func Findings(w io.Writer, findings []doctor.Finding) error {
	var p page
	for _, f := range findings {
		p.row(f.Result, f.Check, f.Detail)
		if f.Fix != "" {
			p.row("", "", "fix: "+f.Fix)
		}
	}
	return p.writeTo(w)
}
