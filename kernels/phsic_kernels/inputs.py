from phsic_kernels.features import FiniteCheck, Inputs, Values, joint_mask

__all__ = ["FiniteCheck", "Inputs", "Values", "joint_mask"]  # MOVING
