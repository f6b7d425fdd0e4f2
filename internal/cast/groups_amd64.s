#include "textflag.h"

// func hasF16C() bool
TEXT ·hasF16C(SB), NOSPLIT, $0-1
	MOVL $1, AX
	CPUID
	BTL  $29, CX
	SETCS ret+0(FP)
	RET

// In each loop, AX counts the elements that are done, and CX is how many lie in whole groups.
#define WHOLE_GROUPS(sizeShift) \
	SHRQ $sizeShift, CX; \
	ANDQ $-16, CX; \
	XORL AX, AX

// Sets the zero flag unless Y0 or Y1 has a NaN.
#define TEST_NAN \
	VCMPPS $3, Y0, Y1, Y2; \
	VTESTPS Y2, Y2

// func widenBFloat16Groups(dst, src []byte) int
TEXT ·widenBFloat16Groups(SB), NOSPLIT, $0-56
	MOVQ dst_base+0(FP), DI
	MOVQ src_base+24(FP), SI
	MOVQ src_len+32(FP), CX
	WHOLE_GROUPS(1)

next:
	CMPQ      AX, CX
	JEQ       done
	VPMOVZXWD (SI)(AX*2), Y0
	VPMOVZXWD 16(SI)(AX*2), Y1
	VPSLLD    $16, Y0, Y0
	VPSLLD    $16, Y1, Y1
	VMOVDQU   Y0, (DI)(AX*4)
	VMOVDQU   Y1, 32(DI)(AX*4)
	ADDQ      $16, AX
	JMP       next

done:
	VZEROUPPER
	MOVQ AX, ret+48(FP)
	RET

// x = (x + 0x7fff + x>>16&1) >> 16
#define ROUND(x) \
	VPSLLD $15, x, Y2; \
	VPSRLD $31, Y2, Y2; \
	VPADDD Y3, x, x; \
	VPADDD Y2, x, x; \
	VPSRLD $16, x, x

// func narrowToBFloat16Groups(dst, src []byte) int
TEXT ·narrowToBFloat16Groups(SB), NOSPLIT, $0-56
	MOVQ     dst_base+0(FP), DI
	MOVQ     src_base+24(FP), SI
	MOVQ     src_len+32(FP), CX
	WHOLE_GROUPS(2)
	VPCMPEQD Y3, Y3, Y3
	VPSRLD   $17, Y3, Y3 // 0x7fff

next:
	CMPQ      AX, CX
	JEQ       done
	VMOVDQU   (SI)(AX*4), Y0
	VMOVDQU   32(SI)(AX*4), Y1
	TEST_NAN
	JNZ       done
	ROUND(Y0)
	ROUND(Y1)
	VPACKUSDW Y1, Y0, Y0
	VPERMQ    $0xd8, Y0, Y0 // packing interleaves the halves
	VMOVDQU   Y0, (DI)(AX*2)
	ADDQ      $16, AX
	JMP       next

done:
	VZEROUPPER
	MOVQ AX, ret+48(FP)
	RET

// func widenFloat16Groups(dst, src []byte) int
TEXT ·widenFloat16Groups(SB), NOSPLIT, $0-56
	MOVQ dst_base+0(FP), DI
	MOVQ src_base+24(FP), SI
	MOVQ src_len+32(FP), CX
	WHOLE_GROUPS(1)

next:
	CMPQ      AX, CX
	JEQ       done
	VCVTPH2PS (SI)(AX*2), Y0
	VCVTPH2PS 16(SI)(AX*2), Y1
	TEST_NAN
	JNZ       done
	VMOVDQU   Y0, (DI)(AX*4)
	VMOVDQU   Y1, 32(DI)(AX*4)
	ADDQ      $16, AX
	JMP       next

done:
	VZEROUPPER
	MOVQ AX, ret+48(FP)
	RET

// func narrowToFloat16Groups(dst, src []byte) int
TEXT ·narrowToFloat16Groups(SB), NOSPLIT, $0-56
	MOVQ dst_base+0(FP), DI
	MOVQ src_base+24(FP), SI
	MOVQ src_len+32(FP), CX
	WHOLE_GROUPS(2)

next:
	CMPQ      AX, CX
	JEQ       done
	VMOVDQU   (SI)(AX*4), Y0
	VMOVDQU   32(SI)(AX*4), Y1
	TEST_NAN
	JNZ       done
	VCVTPS2PH $0, Y0, (DI)(AX*2) // to nearest even, whatever the thread's mode
	VCVTPS2PH $0, Y1, 16(DI)(AX*2)
	ADDQ      $16, AX
	JMP       next

done:
	VZEROUPPER
	MOVQ AX, ret+48(FP)
	RET
