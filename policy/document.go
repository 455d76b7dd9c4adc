package policy

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The YAML parser's cost grows faster than its input does with nesting and
// with the length of keys, and aliases can multiply the work of reading the
// result. No real policy comes near these bounds.
const (
	maxDepth  = 16
	maxKeyLen = 320 // a Kubernetes label's name is at most 317
	maxTokens = 40_000
	maxValues = 100_000
)

// A document is the YAML of one file, read value by value. It keeps the first
// error, after which values read as absent, so callers check once at the end.
type document struct {
	file    string
	text    string
	err     *Error
	anchors map[string]ast.Node
	visited int
}

// A value is a place in a document. The zero node means that it is absent.
type value struct {
	doc  *document
	node ast.Node
	name string // for messages, such as "budget.local"
	line int
}

// readDocument returns the top value of a YAML or JSON file.
func readDocument(file string, data []byte) value {
	d := &document{file: file, anchors: map[string]ast.Node{}}
	if len(data) > MaxFileSize {
		d.fail(0, "the file is larger than %d KiB; split it into several policies", MaxFileSize>>10)
		return value{doc: d}
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		d.fail(0, "the file is not text; save it as UTF-8")
		return value{doc: d}
	}
	// The lexer counts CRLF as two lines after a comment.
	d.text = strings.ReplaceAll(string(text), "\r\n", "\n")
	tokens := lexer.Tokenize(d.text)
	d.checkPasted(tokens)
	tokens = d.onlyDocument(tokens)
	d.checkBounds(tokens)
	if d.err != nil {
		return value{doc: d}
	}
	parsed, err := parser.Parse(tokens, 0)
	if err != nil {
		d.failSyntax(err)
		return value{doc: d}
	}

	var body ast.Node
	for _, doc := range parsed.Docs {
		if doc.Body != nil {
			body = doc.Body
		}
	}
	if body == nil {
		d.fail(0, "the file is empty; write a policy in it, or delete it")
		return value{doc: d}
	}
	for _, node := range ast.Filter(ast.AnchorType, body) {
		if anchor, ok := node.(*ast.AnchorNode); ok {
			name := anchor.Name.GetToken().Value
			if d.anchors[name] != nil {
				d.fail(lineOf(anchor), "the anchor %s is defined twice; rename one", quote(name))
			}
			d.anchors[name] = anchor.Value
		}
	}
	return d.value(body, "the policy", lineOf(body))
}

// checkPasted refuses what comes along when a policy is copied from a page or a
// chat. YAML takes “.*” for a pattern, which then matches nothing.
func (d *document) checkPasted(tokens token.Tokens) {
	for _, tk := range tokens {
		switch line := tk.Position.Line; {
		case tk.Type == token.CommentType:
		case strings.ContainsAny(tk.Value, "“”„‘’"):
			d.fail(line, "%s has a typographic quote; type a plain ' or \" in its place", quote(tk.Value))
		case strings.ContainsRune(tk.Value, '\u00a0'):
			d.fail(line, "%s has a no-break space; type a plain space in its place", quote(tk.Value))
		case strings.HasPrefix(tk.Value, "`"):
			d.fail(line, "YAML has no backticks; remove a Markdown fence, or use plain quotes")
		case strings.HasPrefix(tk.Value, "// "):
			d.fail(line, "// does not begin a comment; remove it, or use # in YAML")
		}
	}
}

// onlyDocument returns the tokens of the one document that is not empty. The
// parser would drop whatever follows an empty one.
func (d *document) onlyDocument(tokens token.Tokens) (body token.Tokens) {
	ended, directiveLine := false, 0
	for _, tk := range tokens {
		switch {
		case tk.Type == token.DirectiveType:
			directiveLine = tk.Position.Line
		case tk.Type == token.CommentType || tk.Position.Line == directiveLine:
		case tk.Type == token.DocumentHeaderType || tk.Type == token.DocumentEndType:
			ended = len(body) > 0
		case ended:
			d.fail(tk.Position.Line, "a second YAML document begins here; put each policy in a file of its own")
			return nil
		default:
			body = append(body, tk)
		}
	}
	return body
}

func (d *document) checkBounds(tokens token.Tokens) {
	if len(tokens) > maxTokens {
		d.fail(0, "the file holds too many values; split it into several policies")
		return
	}
	brackets, dashes := 0, 0
	for i, tk := range tokens {
		if i > 0 && tk.Position.Line != tokens[i-1].Position.Line {
			dashes = 0
		}
		switch tk.Type {
		case token.SequenceStartType, token.MappingStartType:
			brackets++
		case token.SequenceEndType, token.MappingEndType:
			brackets--
		case token.SequenceEntryType, token.MappingKeyType:
			dashes++
		case token.MappingValueType:
			if i > 0 && len(tokens[i-1].Value) > maxKeyLen {
				d.fail(tk.Position.Line, "a key is longer than %d bytes; look for a missing quote", maxKeyLen)
			}
		default:
		}
		if brackets+dashes > maxDepth {
			d.fail(tk.Position.Line, "values are nested more than %d deep; look for a missing bracket", maxDepth)
			return
		}
	}
}

func (d *document) failSyntax(err error) {
	line, message := 0, err.Error()
	if yamlErr, ok := errors.AsType[yaml.Error](err); ok {
		message = yamlErr.GetMessage()
		if tk := yamlErr.GetToken(); tk != nil {
			line = tk.Position.Line
		}
	}
	fix := "check the indentation, and put patterns and globs in single quotes"
	switch {
	case strings.Contains(message, "already defined"):
		fix = "keep one of the two"
	case strings.Contains(message, "escape"):
		fix = "put the text in single quotes, or double each backslash"
	case strings.ContainsRune(message, '\t') || strings.Contains(message, "tab character"):
		fix = "indent with spaces, not tabs"
	}
	d.fail(line, "not valid YAML: %s; %s", message, fix)
}

// fail records the first error. Messages quote the file and reach terminals,
// so what is not printable is escaped.
func (d *document) fail(line int, format string, args ...any) {
	if d.err != nil {
		return
	}
	var message strings.Builder
	for _, r := range fmt.Sprintf(format, args...) {
		if strconv.IsPrint(r) {
			message.WriteRune(r)
		} else {
			message.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	d.err = &Error{File: d.file, Line: line, Message: message.String()}
}

// value follows anchors and aliases to the node that holds the data.
func (d *document) value(node ast.Node, name string, line int) value {
	for d.err == nil {
		d.visited++
		if d.visited > maxValues {
			d.fail(line, "aliases expand to more than %d values; write the policy out without them", maxValues)
		}
		switch n := node.(type) {
		case *ast.AnchorNode:
			node = n.Value
		case *ast.AliasNode:
			alias := n.Value.GetToken().Value
			node = d.anchors[alias]
			if node == nil {
				d.fail(line, "YAML reads %s as an alias; put it in quotes", quote("*"+alias))
			}
		case *ast.TagNode:
			if !strings.HasPrefix(n.Start.Value, "!!") {
				d.fail(line, "YAML reads %s as a tag; put it in quotes", quote(n.Start.Value))
			}
			node = n.Value
		case nil, *ast.NullNode:
			d.fail(line, "%s has no value; give it one, or remove it", name)
		default:
			return value{doc: d, node: node, name: name, line: line}
		}
	}
	return value{doc: d}
}

func lineOf(node ast.Node) int {
	if node == nil || node.GetToken() == nil {
		return 0
	}
	return node.GetToken().Position.Line
}

func (v value) present() bool { return v.node != nil && v.doc.err == nil }

func (v value) isScalar() bool {
	_, ok := v.node.(ast.ScalarNode)
	return ok
}

func (v value) fail(format string, args ...any) { v.doc.fail(v.line, format, args...) }

// text returns a scalar as it was written, so that the label 1.10 stays "1.10"
// and the number 010 is ten.
func (v value) text() string {
	if !v.present() {
		return ""
	}
	switch n := v.node.(type) {
	case *ast.LiteralNode:
		// No value has a use for the line break that ends a block scalar.
		return strings.TrimRight(n.Value.Value, "\n")
	case *ast.StringNode:
		return n.Value
	case ast.ScalarNode:
		return n.GetToken().Value
	}
	v.fail("%s must be one value, not a list or a mapping; put it in quotes if it begins with [ or {", v.name)
	return ""
}

// list returns the items of a sequence. A lone scalar is a list of one.
func (v value) list(limit int) []value {
	if !v.present() {
		return nil
	}
	switch n := v.node.(type) {
	case ast.ScalarNode:
		return []value{v}
	case *ast.SequenceNode:
		if len(n.Values) > limit {
			v.fail("%s has %d entries; keep it to %d", v.name, len(n.Values), limit)
			return nil
		}
		items := make([]value, len(n.Values))
		for i, item := range n.Values {
			items[i] = v.doc.value(item, "an entry of "+v.name, lineOf(item))
		}
		return items
	}
	v.fail(`%s must be a list; begin each entry with "- "`, v.name)
	return nil
}

// An entry is one key of a mapping, with its value not yet looked at.
type entry struct {
	key  string
	line int
	node ast.Node
}

// entries returns a mapping's own keys, then those merged in with "<<". Where a
// key comes twice, the first counts.
func (v value) entries(depth int) []entry {
	if !v.present() {
		return nil
	}
	mapping, ok := v.node.(*ast.MappingNode)
	if !ok {
		v.fail(`%s must be a mapping; write "name: value", with a space after the colon`, v.name)
		return nil
	}
	if depth > maxDepth {
		v.fail("a mapping is merged into itself; write the policy out without aliases")
		return nil
	}
	var own, merged []entry
	for _, pair := range mapping.Values {
		line := lineOf(pair.Key)
		if !pair.Key.IsMergeKey() {
			own = append(own, entry{v.doc.value(pair.Key, "a key", line).text(), line, pair.Value})
			continue
		}
		sources := []value{v.doc.value(pair.Value, `"<<"`, line)}
		if _, ok := sources[0].node.(*ast.SequenceNode); ok {
			sources = sources[0].list(MaxListLen)
		}
		for _, source := range sources {
			merged = append(merged, source.entries(depth+1)...)
		}
	}
	return append(own, merged...)
}

// fields reads a mapping whose keys must be among known. The result holds every
// known key; those that the file leaves out are not present.
func (v value) fields(prefix string, known ...string) map[string]value {
	fields := make(map[string]value, len(known))
	for _, key := range known {
		fields[key] = value{doc: v.doc}
	}
	for _, e := range v.entries(0) {
		if !slices.Contains(known, e.key) {
			v.doc.fail(e.line, "unknown key %s; %s", quote(e.key), suggestKey(e.key, known))
		} else if !fields[e.key].present() {
			fields[e.key] = v.doc.value(e.node, prefix+e.key, e.line)
		}
	}
	return fields
}

// quote shows a piece of the file in a message.
func quote(text string) string {
	const limit = 80
	if len(text) > limit {
		text = strings.ToValidUTF8(text[:limit], "") + "..."
	}
	return `"` + text + `"`
}
