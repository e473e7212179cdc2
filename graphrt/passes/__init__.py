"""Pure `Program -> Program` rewrites."""
