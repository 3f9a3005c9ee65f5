"""From CSV, workbook and Parquet files to columns of numbers and labels."""
