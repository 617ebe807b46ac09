"""The mean-field layer ``h(x) = sum_j weight_j a_j activation(w_j . x + b_j)``."""
