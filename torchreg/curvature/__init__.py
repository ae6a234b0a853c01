"""Ways to hold the penalised Hessian A of the summed objective, each suited to a shape of problem."""
