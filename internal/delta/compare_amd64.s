#include "textflag.h"

// Writes the offset of the lowest bit of AX, and clears that bit.
#define LIST(to) \
	TZCNTQ AX, DX; \
	ADDL CX, DX; \
	MOVW DX, to; \
	BLSRQ AX, AX

// func compareByVectors(list *offsets, old, updated *[page]byte, low uint64) (count int)
TEXT ·compareByVectors(SB), NOSPLIT, $0-40
	MOVQ list+0(FP), R8
	MOVQ old+8(FP), SI
	MOVQ updated+16(FP), DI
	MOVQ low+24(FP), R9
	XORL BX, BX // the count
	XORL CX, CX // the line's offset

line:
	// The processor's own prefetcher stops at the end of a page. These never fault.
	PREFETCHT0 4096(SI)(CX*1)
	PREFETCHT0 4096(DI)(CX*1)

	// AX gets a bit for each byte that differs.
	VMOVDQU   (SI)(CX*1), Y0
	VMOVDQU   32(SI)(CX*1), Y1
	VPCMPEQB  (DI)(CX*1), Y0, Y0
	VPCMPEQB  32(DI)(CX*1), Y1, Y1
	VPMOVMSKB Y0, AX
	VPMOVMSKB Y1, DX
	SHLQ      $32, DX
	ORQ       DX, AX
	NOTQ      AX

	// AX = nonzero(AX, low), which leaves a bit for each element.
	MOVQ  AX, DX
	ANDQ  R9, DX
	ADDQ  R9, DX
	ORQ   DX, AX
	ANDNQ AX, R9, AX

	LEAQ    (R8)(BX*2), R10
	POPCNTQ AX, DX
	ADDQ    DX, BX

	// Few lines have more than two changes. What is written for fewer is not counted.
pair:
	LIST((R10))
	LIST(2(R10))
	LEAQ 4(R10), R10
	JNZ  pair

	ADDQ $64, CX
	CMPQ CX, $4096
	JNE  line
	VZEROUPPER
	MOVQ BX, count+32(FP)
	RET
