"""Turn causes into changes to the user's code. A change is data, and its sentence is made from it."""
