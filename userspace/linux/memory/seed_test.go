package memory

import "flag"

func init() { _ = flag.Set("rapid.seed", "1") } // the command line may still choose another
