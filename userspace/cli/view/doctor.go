package view

import (
	"io"

	"egress-guard/userspace/cli/doctor"
)

// Findings shows each finding, with its mend beneath it.
func Findings(w io.Writer, findings []doctor.Finding) error {
	var p page
	for _, f := range findings {
		p.row(f.Result, f.Check, f.Detail)
		if f.Mend != "" {
			p.row("", "", "mend: "+f.Mend)
		}
	}
	return p.writeTo(w)
}
