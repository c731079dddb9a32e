// GEMMs in BF16, in which a warpgroup takes 64 rows and 16 values of the summed axis, and from 48 to 192 columns.

#define ACC24 TEN() TEN(1) "%20,%21,%22,%23"
#define ACC32 TEN() TEN(1) TEN(2) "%30,%31"
#define ACC64 FIRST_SIXTY "%60,%61,%62,%63"
#define ACC96 FIRST_SIXTY TEN(6) TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95"
#define REGS24(d) REGS16(d, 0), REGS4(d, 16), REGS4(d, 20)
#define REGS32(d) REGS16(d, 0), REGS16(d, 16)
#define REGS96(d) REGS64(d), REGS16(d, 64), REGS16(d, 80)
#define PAIRS(a) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// From shared memory, where both operands have the summed axis along their rows, or both are TRANSPOSED.
template <bool TRANSPOSED> DEVICE void wgmma_bf16(float (&d)[24], u32 a, u32 b, bool add) {
  asm volatile(WGMMA("48k16.f32.bf16.bf16", ACC24, "%24", "%25", "%26", ", %27, %27") : REGS24(d) : "r"(a), "r"(b), "r"((u32)add), "n"(+TRANSPOSED));
}
template <bool TRANSPOSED> DEVICE void wgmma_bf16(float (&d)[32], u32 a, u32 b, bool add) {
  asm volatile(WGMMA("64k16.f32.bf16.bf16", ACC32, "%32", "%33", "%34", ", %35, %35") : REGS32(d) : "r"(a), "r"(b), "r"((u32)add), "n"(+TRANSPOSED));
}
template <bool TRANSPOSED> DEVICE void wgmma_bf16(float (&d)[64], u32 a, u32 b, bool add) {
  asm volatile(WGMMA("128k16.f32.bf16.bf16", ACC64, "%64", "%65", "%66", ", %67, %67") : REGS64(d) : "r"(a), "r"(b), "r"((u32)add), "n"(+TRANSPOSED));
}

// With `a` in four registers, as eight accumulators lie once they are rounded in pairs, and `b` transposed.
#define WGMMA_OF_REGISTERS(width, acc, a, b, add) \
  "{.reg .b64 b; mov.b64 b, {" b ", " DESCRIPTOR_HIGH "}; .reg .pred add; setp.ne.u32 add, " add ", 0;" \
  "wgmma.mma_async.sync.aligned.m64n" width "k16.f32.bf16.bf16 {" acc "}, {" a "}, b, add, 1, 1, 1;}"
DEVICE void wgmma_bf16(float (&d)[32], const u32* a, u32 b, bool add) {
  asm volatile(WGMMA_OF_REGISTERS("64", ACC32, "%32,%33,%34,%35", "%36", "%37") : REGS32(d) : PAIRS(a), "r"(b), "r"((u32)add));
}
DEVICE void wgmma_bf16(float (&d)[64], const u32* a, u32 b, bool add) {
  asm volatile(WGMMA_OF_REGISTERS("128", ACC64, "%64,%65,%66,%67", "%68", "%69") : REGS64(d) : PAIRS(a), "r"(b), "r"((u32)add));
}
DEVICE void wgmma_bf16(float (&d)[96], const u32* a, u32 b, bool add) {
  asm volatile(WGMMA_OF_REGISTERS("192", ACC96, "%96,%97,%98,%99", "%100", "%101") : REGS96(d) : PAIRS(a), "r"(b), "r"((u32)add));
}

// Such an `a` from its transpose. Lane l names the 16 bytes of row l / 16 * 8 + l % 8, half l / 8 % 2.
DEVICE void load_transposed(u32* a, const void* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(address(from)) : "memory");
}

DEVICE void pin(float (&d)[24]) { asm volatile("" : REGS24(d)::"memory"); }
DEVICE void pin(float (&d)[32]) { asm volatile("" : REGS32(d)::"memory"); }
DEVICE void pin(float (&d)[96]) { asm volatile("" : REGS96(d)::"memory"); }
template <int N> DEVICE void pin(u32 (&pairs)[N]) {
  UNROLLED for (u32& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}
