package http1

import "testing"

func TestSavedNumbersNeverChange(t *testing.T) {
	for number, state := range []bodyState{
		0: bodyDone, 1: sized, 2: untilClose, 3: chunkStart, 4: chunkSize, 5: chunkPadding, 6: chunkExtension, 7: chunkSizeLF,
		8: chunkData, 9: chunkDataCR, 10: chunkDataLF, 11: trailerStart, 12: trailerLine, 13: trailerLF, 14: finalLF,
	} {
		body := Body{left: 7, state: state}
		if left, saved := body.Save(); left != 7 || int(saved) != number || LoadBody(7, uint8(number)) != body {
			t.Errorf("state %d is saved as %d, with %d bytes left", number, saved, left)
		}
	}
}

func TestBodyIsSavedAndLoadedAtEveryByte(t *testing.T) {
	const stream = "A \t;x=y\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n"
	body := Body{state: chunkStart}
	for i := range len(stream) {
		body = LoadBody(body.Save())
		if n, err := body.Scan([]byte{stream[i]}); n != 1 || err != nil || body.Endless() || body.Done() != (i == len(stream)-1) {
			t.Fatalf("byte %d: %d, %v, %+v", i, n, err, body)
		}
	}
}

func TestImpossibleNumbersLoadAsEndless(t *testing.T) {
	for _, c := range []Body{{0, finalLF + 1}, {0, sized}, {0, chunkData}, {-1, chunkSize}} {
		if body := LoadBody(c.Save()); !body.Endless() {
			t.Errorf("%+v is loaded as %+v", c, body)
		}
	}
}
