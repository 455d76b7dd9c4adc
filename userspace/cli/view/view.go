// Package view lays out what the commands show an operator.
//
// Hosts, paths and cgroup names are chosen by functions, so none of them is
// trusted: every cell and line passes through [Printable], and cannot move the
// cursor, change colours or begin a line of its own.
package view

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"
	"unicode/utf8"

	"egress-guard/policy"
)

// Printable returns text with whatever is not printable written as an escape.
func Printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if r != utf8.RuneError && strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// JSON writes v, indented. Unlike encoding/json alone, it also escapes the
// control characters beyond ASCII, which some terminals obey.
func JSON(w io.Writer, v any) error {
	data, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	var out strings.Builder
	for _, r := range string(data) + "\n" {
		if r == '\n' || strconv.IsPrint(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	_, err = io.WriteString(w, out.String())
	return err
}

// Count returns "1 rule" or "2 rules".
func Count[N int | int64 | uint64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// A page gathers rows of cells. Neighbouring rows line up as a table.
type page struct {
	text strings.Builder
}

func (p *page) row(cells ...any) {
	for i, cell := range cells {
		if i > 0 {
			p.text.WriteByte('\t')
		}
		p.text.WriteString(Printable(fmt.Sprint(cell)))
	}
	p.text.WriteByte('\n')
}

func (p *page) line(format string, args ...any) { p.row(fmt.Sprintf(format, args...)) }

func (p *page) writeTo(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, p.text.String()); err != nil {
		return err
	}
	return table.Flush()
}

func limitText(limit int64) string {
	if limit == policy.Unlimited {
		return "unlimited"
	}
	return strconv.FormatInt(limit, 10)
}
