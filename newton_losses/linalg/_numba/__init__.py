"""CPU kernels for small matrices. Each public function stands in for the definition that has its name."""
