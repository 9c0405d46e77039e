"""What every page needs: access, sessions, parameters, rendering and error pages."""
