package logs

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestLinesThatNobodyReadsAreDroppedWholeAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, excess = 1024, 7
		reader, writer := io.Pipe()
		q := NewQueue(writer)
		var want strings.Builder
		for i := range 1 + maxQueued/size + excess { // one is being written
			line := fmt.Sprintf("%*d\n", size-1, i)
			io.WriteString(q, line)
			if synctest.Wait(); i <= maxQueued/size {
				want.WriteString(line)
			}
		}
		began := time.Now()
		q.Flush()
		if waited := time.Since(began); waited != time.Second || q.Dropped() != excess {
			t.Errorf("Flush took %v, and %d lines were dropped; want 1s and %d", waited, q.Dropped(), excess)
		}

		go func() {
			q.Flush()
			io.WriteString(q, "later\n")
			q.Flush()
			writer.Close()
		}()
		if got, _ := io.ReadAll(reader); string(got) != want.String()+"later\n" {
			t.Errorf("read %d bytes, want the first lines and the later one", len(got))
		}

		io.WriteString(q, "to a closed pipe\n")
		if q.Flush(); q.Dropped() != excess+1 {
			t.Errorf("%d lines were dropped, want %d", q.Dropped(), excess+1)
		}
	})
}
