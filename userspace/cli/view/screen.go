package view

import (
	"io"
	"os"
	"strings"

	"golang.org/x/term"
)

const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l" // the alternate screen, no cursor, no wrapping
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	home        = "\x1b[H"
	clearLine   = "\x1b[2K"
	clearBelow  = "\x1b[J"
)

// A Screen is a terminal that is redrawn in place.
type Screen struct {
	out     *os.File
	restore func()
}

// OpenScreen takes over out, or returns nil if that is no terminal. If in is a
// terminal too, quit is called when q or Ctrl-C is pressed.
func OpenScreen(in io.Reader, out io.Writer, quit func()) *Screen {
	file, ok := out.(*os.File)
	if !ok || !term.IsTerminal(int(file.Fd())) || os.Getenv("TERM") == "dumb" {
		return nil
	}
	s := &Screen{out: file, restore: func() {}}
	if keys, ok := in.(*os.File); ok {
		if state, err := term.MakeRaw(int(keys.Fd())); err == nil {
			s.restore = func() { _ = term.Restore(int(keys.Fd()), state) }
			go awaitQuit(keys, quit)
		}
	}
	_, _ = file.WriteString(enterScreen) // Draw reports a terminal that has gone.
	return s
}

func awaitQuit(keys io.Reader, quit func()) {
	const ctrlC, ctrlD = "\x03", "\x04"
	defer quit()
	for key := make([]byte, 1); ; {
		if _, err := keys.Read(key); err != nil || strings.Contains("qQ"+ctrlC+ctrlD, string(key)) {
			return
		}
	}
}

// Draw replaces what is shown with what write writes, cut to fit.
func (s *Screen) Draw(write func(w io.Writer, height int) error) error {
	width, height, err := term.GetSize(int(s.out.Fd()))
	if err != nil || width == 0 || height == 0 {
		width, height = 80, 24
	}
	var text strings.Builder
	if err := write(&text, height); err != nil {
		return err
	}
	lines := strings.Split(text.String(), "\n")
	lines = lines[:min(len(lines), height)]
	for i, line := range lines {
		if runes := []rune(line); len(runes) > width {
			line = string(runes[:width-1]) + "…"
		}
		lines[i] = clearLine + line
	}
	frame := home + strings.Join(lines, "\r\n")
	if len(lines) < height {
		frame += clearBelow
	}
	_, err = s.out.WriteString(frame)
	return err
}

// Close gives the terminal back as it was.
func (s *Screen) Close() {
	_, _ = s.out.WriteString(leaveScreen)
	s.restore()
}
