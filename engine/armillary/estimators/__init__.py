"""What all estimators share: accepting inputs, fitting, projecting, saving and loading."""
