package loader

// One little-endian object serves amd64 and arm64. The multiarch directories
// are where Debian keeps <asm/types.h>.

//go:generate go tool bpf2go -cc clang-16 -strip llvm-strip-16 -target bpfel -type record -type record_kind -type mode -type wish -type origin -type sender -type selection -type selection_flag -type list -type tally_kind -type tuple -type address gate ../bpf/gate.c -- -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu
//go:generate go tool bpf2go -cc clang-16 -strip llvm-strip-16 -target bpfel -type speech -type event -type event_kind -type send -type treatment arrivals ../bpf/arrivals.c -- -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu
