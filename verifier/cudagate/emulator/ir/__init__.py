"""The intermediate representation (IR): its data types, its text form and its analyses."""
