package policy

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/linux/turns"
)

// IsPolicyFile reports whether a file of this name in a policy directory is
// read. Hidden files are not, which leaves out editors' swap and lock files and
// a ConfigMap's own entries.
func IsPolicyFile(name string) bool {
	return !strings.HasPrefix(name, ".") &&
		slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name)))
}

// ReadFile reads and parses one policy file, whatever its name, and passes it
// to check unless that is nil. An error is an [*Error].
func ReadFile(path string, check func(*Policy) error) (*Policy, error) {
	p, err := readContent(path).parse(path)
	if err == nil {
		err = p.check(check)
	}
	if err != nil {
		return nil, err
	}
	return p, nil
}

// content is what reading a file gave.
type content struct {
	data []byte
	err  error
	// open is true if some process had the file open for writing.
	open bool
}

// readContents reads the policy files of a directory, by name.
func readContents(dir string) (map[string]content, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	contents := map[string]content{}
	for _, entry := range entries {
		turns.Breathe()
		if IsPolicyFile(entry.Name()) {
			contents[entry.Name()] = readContent(filepath.Join(dir, entry.Name()))
		}
	}
	return contents, nil
}

func readContent(path string) content {
	// Without O_NONBLOCK, opening a FIFO would wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return content{err: err}
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return content{err: err}
	}
	if !info.Mode().IsRegular() {
		return content{err: errNotRegular}
	}
	// The first half of a policy is often a valid policy with fewer rules. The
	// kernel refuses a read lease while the file is open for writing, and one
	// that it grants makes writers wait until the file is closed here.
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	open := errors.Is(err, unix.EAGAIN)

	data, err := io.ReadAll(io.LimitReader(file, MaxFileSize+1))
	return content{data: data, err: err, open: open}
}

var errNotRegular = errors.New("not a regular file")

func (c content) parse(path string) (*Policy, *Error) {
	if c.err != nil {
		return nil, readError(path, c.err)
	}
	return parse(path, c.data)
}

func readError(path string, err error) *Error {
	fix := "check the path"
	switch {
	case errors.Is(err, fs.ErrPermission):
		fix = "let this user read it"
	case errors.Is(err, errNotRegular):
		fix = "move it away, or give it a name that does not end in .yaml, .yml or .json"
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return &Error{File: path, Message: fmt.Sprintf("cannot be read: %v; %s", err, fix)}
}

// check runs the caller's own validation. An error that is not an *Error is
// taken to be about the CA, and is put on the line of tls.inspect.
func (p *Policy) check(check func(*Policy) error) *Error {
	if check == nil {
		return nil
	}
	err := check(p)
	if err == nil {
		return nil
	}
	if placed, ok := errors.AsType[*Error](err); ok {
		return placed
	}
	return &Error{File: p.File, Line: p.inspectLine, Message: err.Error()}
}
