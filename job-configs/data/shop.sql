-- Makes the sample shop, all of it made up: sqlite3 shop.db < shop.sql
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, email TEXT, country TEXT, joined DATE);
CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT NOT NULL, price DECIMAL(8,2), in_stock BOOLEAN);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER, status TEXT, placed_at DATETIME);
CREATE TABLE order_items (order_id INTEGER, sku TEXT, quantity INTEGER, PRIMARY KEY (order_id, sku));
CREATE VIEW revenue_by_day AS
  SELECT date(placed_at) AS day, round(sum(quantity * price), 2) AS revenue
  FROM orders JOIN order_items ON order_id = id JOIN products USING (sku) GROUP BY 1;

CREATE TEMP TABLE n AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200) SELECT i FROM n;
INSERT INTO products VALUES
  ('D4', 'Four-sided die', 0.80, 1), ('D6', 'Six-sided die', 0.50, 1), ('D8', 'Eight-sided die', 0.90, 1),
  ('D12', 'Twelve-sided die', 1.20, 0), ('D20', 'Twenty-sided die', 1.75, 1), ('CUP', 'Leather cup', 14.99, 1);
INSERT INTO customers
  SELECT i, 'Customer ' || i, iif(i % 9, 'customer' || i || '@example.com', NULL),
         substr('USDEJPBRIN', i % 5 * 2 + 1, 2), date('2026-01-01', (i * 5) || ' days')
  FROM n WHERE i <= 40;
INSERT INTO orders
  SELECT i, i * 7 % 40 + 1, CASE WHEN i % 17 = 0 THEN 'cancelled' WHEN i > 180 THEN 'open' ELSE 'shipped' END,
         datetime('2026-09-01 08:00:00', (i * 437) || ' minutes')
  FROM n;
INSERT INTO order_items SELECT i, sku, (i + p.rowid) % 4 + 1 FROM n, products AS p WHERE (i + p.rowid) % 3 = 0;
