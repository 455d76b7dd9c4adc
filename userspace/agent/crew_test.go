package agent

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
)

func TestPartsAreClosedInReverseOnceTheGoroutinesHaveEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrew()
		var events []string
		c.onClose(func() { events = append(events, "first part") })
		c.onClose(func() { events = append(events, "second part") })
		finish := make(chan struct{})
		c.background(func() {
			<-c.work.Done()
			<-finish
			events = append(events, "goroutine")
		})

		go c.close()
		synctest.Wait()
		close(finish)
		synctest.Wait()
		if want := []string{"goroutine", "second part", "first part"}; !slices.Equal(events, want) {
			t.Errorf("ended in the order %q, want %q", events, want)
		}
	})
}

func TestTheFirstFailureIsKeptAndNoLaterOneBlocks(t *testing.T) {
	c := newCrew()
	first := errors.New("first")
	c.spawn(func() error { return first })
	c.running.Wait()
	c.spawn(func() error { return errors.New("second") })
	c.close()
	if err := <-c.failed; !errors.Is(err, first) {
		t.Errorf("failed with %v", err)
	}
}
