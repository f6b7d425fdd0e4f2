#include "textflag.h"

// func isIntel() bool
TEXT ·isIntel(SB), NOSPLIT, $0-1
	XORL AX, AX
	CPUID
	CMPL BX, $0x756e6547 // "Genu"
	SETEQ ret+0(FP)
	RET

#define LINE(at) \
	VMOVDQU at(SI), Y0; \
	VMOVDQU at+32(SI), Y1; \
	VMOVNTDQ Y0, at(DI); \
	VMOVNTDQ Y1, at+32(DI)

// func copyBlocks(to, from []byte)
TEXT ·copyBlocks(SB), NOSPLIT, $0-48
	MOVQ to_base+0(FP), DI
	MOVQ to_len+8(FP), CX
	MOVQ from_base+24(FP), SI

block:
	MOVL $64, AX

lines:
	LINE(0)
	LINE(4096)
	LINE(8192)
	LINE(12288)
	ADDQ $64, SI
	ADDQ $64, DI
	DECL AX
	JNZ  lines
	ADDQ $12288, SI
	ADDQ $12288, DI
	SUBQ $16384, CX
	JNZ  block

	// These stores are not ordered with the ones that will report them.
	SFENCE
	VZEROUPPER
	RET
