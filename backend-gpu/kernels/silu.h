// SwiGLU's arithmetic. Whichever kernel does it, the bits are the same.

DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp(-x)); }
DEVICE float swiglu_of(float gate, float up) { return gate * sigmoid(gate) * up; }
