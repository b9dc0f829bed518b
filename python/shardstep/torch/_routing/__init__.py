"""How `for_model` sorts a model's parameters into groups."""
