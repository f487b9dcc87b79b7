#!/usr/bin/env bash
# cute_layouts.sh INCLUDE: prints dev/test/fixtures/cute_layouts.txt, which says where NVIDIA's CuTe has each element of
# mma's and ldmatrix's operands. INCLUDE is CUTLASS's include folder; the fixture is from nvidia-cutlass 4.2.0.0 on PyPI.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cat >"$folder/layouts.cu" <<'END'
#include <cute/tensor.hpp>

// The layouts of copies count bits, and those of products count elements.
template <class Layout>
void show(const char* name, Layout layout, int unit) {
    printf("%s", name);
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < cute::size<1>(layout); i += unit) printf(" %d", int(layout(lane, i)) / unit);
    }
    printf("\n");
}

int main() {
    using Product = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    using Load = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
    using Transposing = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;
    show("A", Product::ALayout(), 1);
    show("B", Product::BLayout(), 1);
    show("C", Product::CLayout(), 1);
    show("ldmatrix.from", Load::SrcLayout(), 16);
    show("ldmatrix.to", Load::DstLayout(), 16);
    show("ldmatrix.trans.from", Transposing::SrcLayout(), 16);
    show("ldmatrix.trans.to", Transposing::DstLayout(), 16);
}
END
nvcc -std=c++17 -w -I"$1" "$folder/layouts.cu" -o "$folder/layouts"
"$folder/layouts"
