"""From folders, tables, archives and named sets to a listing of labelled images."""
